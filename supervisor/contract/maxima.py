"""Every size and count that is bounded in judging a contract."""

from ..maxima import MIB

REPORT_BYTES = 64 * MIB  # All the JUnit reports of one check together.
PROBE_BYTES = 1024 * MIB  # With xdist, each worker lists every test.
PROBE_LINE_BYTES = 4 * MIB
REPORT_FILES = 20_000
REPORT_DEPTH = 200
METRICS_BYTES = 64 * MIB
RULINGS_BYTES = 16 * MIB
SOURCE_BYTES = 4 * MIB  # A script, a conftest.py or a file of settings that we read.
RECORD_BYTES = 32 * MIB
COPIED_FILE_BYTES = 8 * MIB  # In a copy of a tree, a larger file that has not changed is a link.
SNAPSHOT_BYTES = 1024 * MIB
NAMED_CULPRITS = 100
NAME_CHARACTERS = 200
TAIL_BYTES = 4000
