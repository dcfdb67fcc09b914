"""The two errors that the driver raises and users catch. The package exports both."""


class ConfigError(ValueError):
    """The training arguments, or the cluster they point at, cannot work. No worker has trained."""

    __module__ = "tfx_k8s_trainer"


class TrainingError(RuntimeError):
    """Training did not produce a model."""

    __module__ = "tfx_k8s_trainer"
