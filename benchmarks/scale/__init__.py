"""The executor with a thousand workers, on the real API server with simulated nodes."""
