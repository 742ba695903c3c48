"""Every size and count that is bounded. docs/limits.md says what happens past each."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

POLICY_BYTES = 1 * MIB
JOURNAL_LINE_BYTES = 64 * MIB  # The kernel allows 6 MiB of arguments, and JSON may take six bytes for one.
VERDICT_BYTES = 64 * MIB
KEY_BYTES = 64 * KIB
JOB_BYTES = 16 * MIB
LABEL_BYTES = 16 * KIB
TICKET_BYTES = 256 * KIB
LABEL_TEXT_CHARACTERS = 500
DURATION_SECONDS = 366 * 24 * 3600
SIZE_BYTES = (1 << 53) - 1

FOLDER_DEPTH = 256
HOLE_BYTES = 8 * GIB  # A sparse file costs the agent nothing to make, and us a second for each GiB.
EVERY_VERSION_BYTES = 1 * MIB
PATCHED_FILE_BYTES = 4 * MIB

PATTERN_SECONDS = 5
SOURCE_BYTES = 8 * MIB
DOTTED_PARTS = 16
MEANINGS_OF_A_NAME = 32
VALUES_OF_A_CALL = 2000

ATTEMPTS = 100
FEEDBACK_BYTES = 64 * KIB  # It must fit in one argument, as in "$(cat $SUPERVISOR_FEEDBACK)".

OUTPUT_PART_BYTES = 8 * MIB
GIT_OUTPUT_BYTES = 4 * MIB
GIT_STATUS_LINES = 1000
GIT_SECONDS = 60

MODEL_BODY_BYTES = 64 * MIB

QUEUED_JOBS = 10_000
WAITING_JOBS = 32  # Each has a process.
DAEMON_CLIENTS = 32
DAEMON_REQUEST_SECONDS = 30
DAEMON_LOG_BYTES = 8 * MIB
