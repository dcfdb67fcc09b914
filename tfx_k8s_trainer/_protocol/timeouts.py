"""The time limits that depend on each other, in seconds."""

PING = 2.0
# An agent gives up on the hub before the hub gives up on it, so its ranks are dead when the next attempt starts.
AGENT_SILENCE = 15.0
SILENCE = AGENT_SILENCE + 5

AGREEMENT = 8.0  # for the hub to learn how often each rank has called preempted()
RANK_AGREEMENT = AGREEMENT + 2  # for a rank to get the hub's answer
STACKS = SILENCE + 10  # a worker that sends none has lost its node, and is not stalled

KILL = 20.0  # for killed processes to be gone; a device's driver can hold one up
SAVE_LOGS = 25.0
ABORT = KILL + SAVE_LOGS + 5  # for a worker to be idle after an abort

STORE = 2.0  # between snapshots in the run folder; GCS takes one write a second to an object
REPEAT = 5.0  # between snapshots in worker 0's log, when nothing changes

QUIET_HELPER = 30.0  # a thread or a child that does nothing for this long, after the task has returned, is ended
BUSY_HELPER = 3600.0  # and one that never stops
STALL_WARNING = 300.0
