"""The built-in limits on sizes, counts and times. docs/limits.md says what happens past each one."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# Policies, holds and records
MAX_POLICY_BYTES = 1 * MIB
MAX_JOURNAL_LINE_BYTES = 64 * MIB  # The kernel allows 6 MiB of arguments, and JSON may take six bytes for one.
MAX_VERDICT_BYTES = 64 * MIB
MAX_KEY_BYTES = 64 * KIB
MAX_JOB_BYTES = 16 * MIB
MAX_NAMED_RESOURCES = 200  # With the GPUs, their locks must fit in one message of 253 descriptors.
MAX_LABEL_BYTES = 16 * KIB
MAX_TICKET_BYTES = 256 * KIB
MAX_BACKLOG_JOBS = 1_000
MAX_USAGE_BYTES = 32 * MIB
MAX_USAGE_LINES = 500_000
MAX_LABEL_TEXT_CHARACTERS = 500
MAX_DURATION_SECONDS = 366 * 24 * 3600
MAX_SIZE_BYTES = (1 << 53) - 1

# Workspaces
MAX_FILES_IN_TREE = 2_000_000  # For comparison, ImageNet has 1,400,000.
MAX_FOLDER_DEPTH = 256
MAX_SPARSE_HOLE_BYTES = 8 * GIB  # A sparse file is free to create, but takes a second per GiB to read.
MAX_FULL_HISTORY_FILE_BYTES = 1 * MIB
MAX_PATCHED_FILE_BYTES = 4 * MIB
MAX_SOURCE_RESERVE_BYTES = 256 * MIB
MAX_UNREAD_SECONDS = 7 * 24 * 3600  # A failing disk changes no file's times.
MAX_PRUNE_WAIT_SECONDS = 120
MAX_UNMENTIONED_STORE_BYTES = 10 * GIB

# Lanes and call sites
MAX_PATTERN_SECONDS = 5
MAX_SOURCE_BYTES = 8 * MIB
MAX_SOURCE_SECONDS_PER_MIB = 10
MAX_DOTTED_NAME_PARTS = 16
MAX_MEANINGS_PER_NAME = 32
MAX_VALUES_PER_CALL = 2000

# Attempts
MAX_ATTEMPTS = 100
MAX_FEEDBACK_BYTES = 64 * KIB  # It must fit in one argument, as in "$(cat $SUPERVISOR_FEEDBACK)".
MAX_GIVE_UP_CHARACTERS = 2000
MAX_FIGURE_FILE_BYTES = 64 * MIB
MAX_LISTED_LEFTOVERS = 100

# Attaching to a job's terminal
MAX_SCROLLBACK_LINES = 10_000
MAX_SCROLLBACK_BYTES = 32 * MIB
MAX_TERMINAL_SIZE = 1_000
MAX_VIEWERS = 16
MAX_VIEWER_BACKLOG_BYTES = 1 * MIB
MAX_TYPED_AHEAD_BYTES = 4 * MIB

# Output, and git
MAX_OUTPUT_PART_BYTES = 8 * MIB
MAX_OUTPUT_HEAD_PARTS = 16
MAX_GIT_OUTPUT_BYTES = 4 * MIB
MAX_GIT_STATUS_LINES = 1000
MAX_GIT_SECONDS = 60
MAX_APPLY_GIT_SECONDS = 1800  # To verify and merge the commits of a private copy.

# The network
MAX_MODEL_BODY_BYTES = 64 * MIB
MAX_MODEL_BYTES_IN_FLIGHT = 512 * MIB
MAX_HTTP_HEAD_BYTES = 64 * KIB
MAX_CONNECTIONS = 1024
MAX_NETWORK_REQUESTS = 100_000
MAX_CONNECT_SECONDS = 10
MAX_STALL_SECONDS = 10
MAX_MODEL_SILENCE_SECONDS = 3600

# The queue
MAX_RUN_NAME_CHARACTERS = 100
MAX_PRIORITY = 1_000_000
MAX_COPIES = 64
MAX_COPIES_INPUT_LAG_BYTES = 64 * MIB  # Of standard input, between the fastest and the slowest run of --copies.
MAX_NAMED_EDITS = 100
MAX_QUEUED_JOBS = 10_000
MAX_WAITING_JOBS = 32  # Each of these has a process.
MIN_FREE_BYTES_FOR_JOB = 16 * MIB
MAX_DAEMON_CLIENTS = 32
MAX_DAEMON_REQUEST_SECONDS = 30
MAX_DAEMON_LOG_BYTES = 8 * MIB

# Transcripts
MAX_TRANSCRIPT_RECORD_BYTES = 64 * MIB
MAX_TRANSCRIPT_LINE_BYTES = 256 * MIB  # In a file that the user names. Skipping a line means reading it.
MAX_TRANSCRIPT_BYTES = 1 * GIB  # All the transcripts of one attempt together.
MAX_TRANSCRIPT_FILES = 1000
MAX_COST_MODELS = 100  # Those that a cost lists by name.
MAX_CLAIMS = 10_000

# Judging a contract
MAX_JUNIT_BYTES = 64 * MIB  # All the JUnit reports of one check together.
MAX_PROBE_BYTES = 1024 * MIB  # With xdist, each worker lists every test.
MAX_PROBE_LINE_BYTES = 4 * MIB
MAX_JUNIT_FILES = 20_000
MAX_JUNIT_DEPTH = 200
MAX_METRIC_ROW_BYTES = 16 * MIB
MAX_RELATED_METRIC_FILES = 20
MAX_DENSE_SERIES_POINTS = 500
MAX_SERIES_READ_BYTES = 1 * MIB
MAX_SERIES_DOCUMENT_BYTES = 16 * MIB
MAX_SERIES_FILES = 20
MAX_SERIES_CLOSING_SECONDS = 2
MAX_COMPARED_RUNS = 20
MAX_RULINGS_BYTES = 16 * MIB
MAX_CHECK_SOURCE_BYTES = 4 * MIB  # A script, a conftest.py or a file of settings that we read.
MAX_INSTALLED_LIST_BYTES = 32 * MIB
MAX_COPIED_FILE_BYTES = 8 * MIB  # In a copy of a tree, a larger unchanged file is mounted, not copied.
MAX_COPIED_DATA_FILES = 1000  # An unchanged data folder with more files is mounted, not copied.
MAX_COPIED_DATA_BYTES = 64 * MIB  # The same, for its size.
MAX_COPIED_IGNORED_BYTES = 512 * MIB  # Without overlays, an ignored folder up to this size is copied, to be writable.
MAX_PRIVATE_DATA_FILES = 20_000  # In a private copy, a folder with more files and no code is shown, not copied.
MAX_PRIVATE_DATA_BYTES = 256 * MIB  # The same, for its size without the files that are shown singly.
MAX_PRIVATE_FOLDER_BYTES = 2 * GIB  # The same, whatever it holds.
MAX_MOUNTED_FILES = 200
MAX_BYTECODE_FILES = 100_000
MAX_CHECK_SCRIPTS = 200
MAX_SCRIPT_MEMORY_BYTES = 512 * MIB  # To parse all the shell scripts of one check.
MAX_SCRIPT_SECONDS = 20  # Of CPU, for the same.
MAX_EXPANSION_BYTES = 32 * MIB  # The text and words found in them.
MAX_CHEAT_DATA_FILES = 200
MAX_COMPARED_LINES = 20_000
MAX_CHANGED_LINES = 12  # Shown for one expectation in a review.
MAX_SNAPSHOT_FILE_BYTES = 1024 * MIB
MAX_CHEAT_NODES = 200_000  # Syntax nodes in the searched functions of one file.
MAX_CHEAT_SECONDS = 20
MAX_CHEAT_DEPTH = 100
MAX_CHEAT_CASES = 2000
MAX_NAMED_CULPRITS = 100
MAX_CULPRIT_CHARACTERS = 200
MAX_CHECK_TAIL_BYTES = 4000

# Untrusted exports, receipts and time stamps
MAX_SIGNATURES = 100
MAX_ACCEPTANCE_BYTES = 64 * KIB
MAX_NOTE_CHARACTERS = 2000
MAX_REASONS_PER_CODE = 100
# Up to this size a receipt may have any layout. A larger one must have one entry per line, as we write it.
MAX_FREE_FORM_RECEIPT_BYTES = 64 * MIB
MAX_REVEALED_BYTES = 64 * MIB
MAX_STAMP_BYTES = 256 * KIB
MAX_TSA_ROOTS_BYTES = 4 * MIB
MAX_STAMP_SECONDS = 10
# A small export must not be able to expand into a tree that fills our memory.
MAX_FOREIGN_MANIFEST_BYTES = 128 * MIB
MAX_FOREIGN_TREE_BYTES = 512 * MIB
MAX_EXPORT_INDEX_BYTES = 16 * MIB
MAX_EXPORT_LIST_BYTES = 1 * MIB  # The zip file's own list of members.
MAX_LINK_TARGET_BYTES = 4096

# Stored requests to a model
# A body is stored as a delta, so reading it rebuilds all earlier ones. Past either limit, the next is stored whole.
MAX_DELTA_CHAIN_BODIES = 2000
MAX_DELTA_CHAIN_BYTES = 2 * GIB

# The sandbox
MAX_CONTAINER_PROCESSES = 32768
MAX_AGENT_SETTINGS_BYTES = 64 * MIB
MAX_GIT_SETTINGS_BYTES = 1 * MIB
MAX_PROTECTED_MOUNTS = 500
MAX_EVENT_BYTES = 16 * MIB
MAX_THREAD_WAIT_SECONDS = 10
MAX_SCRATCH_ENTRY_BYTES = 1 * MIB  # In the temp folder, a larger file or folder is kept whatever its name.
MAX_SCRATCH_BYTES = 16 * MIB  # The same, for all of them together.
MAX_NAMED_TEMP_FILES = 100
MAX_HURRIED_COPY_SECONDS = 5  # To copy the temp files of a run that was stopped or killed.

# Runs that share a folder
MAX_FOLLOWED_OUTPUTS = 2000

# Reports and the dashboard
MAX_PAGE_STEPS = 250_000
MAX_PAGE_STEP_CHARACTERS = 48 * MIB
MAX_PAGE_OUTPUT_LINES_PER_STEP = 12
MAX_PAGE_OUTPUT_LINES = 200
MAX_PAGE_OUTPUT_BYTES = 256 * MIB
MAX_PAGE_MATCHES = 200
MAX_PAGE_LINE_CHARACTERS = 1000
MAX_PAGE_FILES = 1000
MAX_PAGE_PATCH_LINES_PER_FILE = 2000
MAX_PAGE_PATCH_LINES = 20_000
MAX_PAGE_PATCH_READ_BYTES = 64 * MIB
MAX_PAGE_ROWS = 500  # In a table of findings, claims or hosts.
MAX_PAGE_EXPECTATIONS = 100  # For one problem.
MAX_PLOT_POINTS = 600
MAX_MARKDOWN_CHARACTERS = 60_000  # GitHub takes a comment of 65,536.

MAX_DASHBOARD_LINE_BYTES = 8 * KIB
MAX_DASHBOARD_CONNECTIONS = 64
MAX_DASHBOARD_RUNS = 500
MAX_DASHBOARD_BUILD_SECONDS = 120
