"""How much one page holds, and one request. docs/limits.md says what happens past each."""

from ..maxima import KIB, MIB

STEPS = 250_000
STEP_CHARACTERS = 48 * MIB
OUTPUT_LINES_OF_A_STEP = 12
OUTPUT_LINES = 200
LINE_CHARACTERS = 1000
LISTED_FILES = 1000
PATCH_LINES_OF_A_FILE = 2000
PATCH_LINES = 20_000
PATCH_READ_BYTES = 64 * MIB
LISTED_ROWS = 500  # Of findings, claims or hosts.
PLOT_POINTS = 600
MARKDOWN_CHARACTERS = 60_000  # GitHub takes a comment of 65,536.

REQUEST_LINE_BYTES = 8 * KIB
CONNECTIONS = 64
LISTED_RUNS = 500
BUILD_SECONDS = 120
