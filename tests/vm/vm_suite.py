"""The ordinary tests whose outcome depends on the kernel or the processor, run in the guest against the wheel."""

import shlex

import pytest

PYTEST = """
cd /opt/source; export CI=true TEST_TIMEOUT=300 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
pytest -v --tb=short -p no:cacheprovider -p pytest_timeout --timeout=1800 -m 'not root'"""
OLD_HOSTS, GUARDS, EVERYWHERE = (f"tests/backends/test_{name}.py" for name in ("old_hosts", "guards", "everywhere"))
# Each group's files, and a `-k` expression for its tests. {} is the set-up: landlock or namespaces.
GROUPS = {
    "listener": (
        [OLD_HOSTS, "tests/sandbox/test_sends.py"],
        "(listed_as_unguarded_succeed or keep_working) and {}-2 or lone_thread or full_queue",
    ),
    "guards": ([EVERYWHERE], "(recorded_checked or nothing_outside or hold_of_a_killed or terminal) and {}"),
    "copies": (["tests/copies/test_private.py"], "work_stays and {}"),
    "readme": (["tests/test_readme.py"], "test_usage_lines_run"),
    "guides": (["tests/test_guides.py"], "not real_agents"),
}
# These choose their set-up themselves, or depend on the processor alone.
ONCE = [
    f"{OLD_HOSTS}::test_every_action_succeeds_without_the_sandbox",
    f"{OLD_HOSTS}::test_signals_interrupt_the_same_calls_as_without_the_sandbox",
    f"{GUARDS}::test_calls_that_escape_the_tracer_are_refused",
    f"{GUARDS}::test_io_uring_and_keyring_calls_are_refused",
    "tests/sandbox/test_kernel.py::test_unknown_calls_fail_with_enosys_and_a_mode_set_by_a_known_one_is_recorded",
    f"{GUARDS}::test_calls_needed_by_cuda_and_multiprocessing_work",
    f"{GUARDS}::test_terminal_injection_is_refused",
    "tests/sandbox/test_sends.py::test_tcp_socket_cannot_be_swapped_for_a_datagram_socket",
    "tests/backends/test_temp_folder.py::test_rename_from_the_temp_folder_works_and_is_recorded",
    "tests/copies/test_shown.py::test_shown_folder_moves_with_its_files_or_not_at_all[landlock-trace]",
    "tests/copies/test_private.py::test_environment_is_writable_under_an_overlay_and_a_hand_edit_in_it_is_seen",
]


def run_tests(guest, *arguments):
    """Fail unless all the chosen tests pass. With CI set, one that lacks something fails too."""
    print(guest.sh(f"{PYTEST} {shlex.join(arguments)}").out)


@pytest.mark.parametrize("group", GROUPS)
def test_namespaces_forbidden(guest, no_namespaces, group):
    files, expression = GROUPS[group]
    run_tests(guest, *files, "-k", expression.format("landlock"))


@pytest.mark.parametrize("group", GROUPS)
def test_namespaces_allowed(guest, group):
    files, expression = GROUPS[group]
    run_tests(guest, *files, "-k", expression.format("namespaces"))


def test_system_calls(guest):
    run_tests(guest, *ONCE)
