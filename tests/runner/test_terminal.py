"""The agent's terminal: keys, size and job control."""

import json
import sys

import pexpect
import pyte
import pytest

from support.project import SUPERVISOR, is_alive, python, until
from support.terminal import PROMPT, is_raw, open_shell, open_terminal

LOOP = "while :; do sleep .1; done"
FULL_SCREEN = """
import curses
def main(screen):
    curses.init_pair(1, curses.COLOR_RED, curses.COLOR_BLACK)
    key = None
    while key != ord('q'):
        screen.erase(); screen.border()
        screen.addstr(2, 2, f'size {screen.getmaxyx()} key {key}', curses.color_pair(1))
        key = screen.getch()
curses.wrapper(main)
"""


def supervised(project, script, *flags):
    return open_terminal(project, SUPERVISOR, "run", *flags, "--", "sh", "-c", script)


def ended(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


def drawn(terminal, screen, text):
    stream = pyte.Stream(screen)
    while not any(text in line for line in screen.display):
        stream.feed(terminal.read_nonblocking(4096, 60))


def test_full_screen_program_has_its_colours_keys_and_size(project):
    terminal = open_terminal(project, SUPERVISOR, "run", "--", *python(FULL_SCREEN))
    screen = pyte.Screen(120, 30)
    drawn(terminal, screen, "size (30, 120) key None")
    assert screen.buffer[2][2].fg == "red"
    terminal.send("\x1bOA")
    drawn(terminal, screen, "key 259")
    terminal.setwinsize(20, 70)
    drawn(terminal, screen, "size (20, 70)")
    terminal.send("q")
    assert ended(terminal) == 0


@pytest.mark.parametrize("pipe", ["", " | cat"], ids=["attached", "pipeline"])
def test_each_ctrl_c_reaches_the_agent_once_and_the_run_goes_on(project, pipe):
    project.write("agent.sh", 'trap "echo got >> got" INT; echo up > up; until [ -e go ]; do sleep .1; done', 0o755)
    shell = open_shell(project)
    shell.sendline("supervisor run --contract true -- ./agent.sh" + pipe)
    project.wait_for("up")
    for presses in (1, 2):
        shell.sendintr()
        until(lambda presses=presses: project.wait_for("got").split() == ["got"] * presses)
    project.write("go", "")
    shell.expect("PASSED")
    assert project.wait_for("got") == "got\ngot"


def test_ctrl_c_that_ends_the_agent_interrupts_the_run(project):
    terminal = supervised(project, "echo up; exec sleep 600", "--contract", "touch checked")
    terminal.expect("up\r\n")
    terminal.sendintr()
    assert ended(terminal) == 130
    assert project.records()[0].outcome == "interrupted"
    assert not (project.root / "checked").exists()


@pytest.mark.parametrize("recorder", ["trace", "sample"])
def test_ctrl_z_returns_a_sane_prompt_and_fg_resumes(project, recorder):
    shell = open_shell(project)
    shell.sendline(f"supervisor run --recorder {recorder} --hold card -- sh -c 'echo $$ > up; read a; echo got-$a'")
    project.wait_for("up")
    assert is_raw(shell)
    shell.sendcontrol("z")
    shell.expect("Stopped")
    shell.expect_exact(PROMPT)
    assert not is_raw(shell)
    assert json.loads((project.locks / "card.lock").read_text())["holder"]
    assert "stopped" in project.run("true", "--hold", "card", "--hold-timeout", "0").err
    shell.sendline("fg")
    until(lambda: is_raw(shell))
    shell.sendline("word")
    shell.expect("got-word")
    shell.expect_exact(PROMPT)
    assert not is_raw(shell)


def test_ctrl_z_then_bg_lets_the_run_finish(project):
    shell = open_shell(project)
    shell.sendline("supervisor run --contract true -- sh -c 'mkfifo go; echo up > up; read a < go'")
    project.wait_for("up")
    shell.sendcontrol("z")
    shell.expect_exact(PROMPT)
    shell.sendline("bg")
    project.write("go", "\n")
    shell.expect("PASSED")


def test_background_run_leaves_the_keys_to_the_shell_until_fg(project):
    shell = open_shell(project)
    shell.sendline("supervisor run -- sh -c 'read a; echo got-$a' &")
    shell.expect("waiting for the terminal")
    shell.sendline("echo shell-$((1+1))")
    shell.expect("shell-2")
    shell.sendline("fg")
    until(lambda: is_raw(shell))
    shell.sendline("word")
    shell.expect("got-word")


def test_agent_in_a_pipeline_gets_the_keys_when_it_asks(project):
    shell = open_shell(project)
    shell.sendline("supervisor run -- sh -c 'read a; test -t 2 && echo got-$a' | tr a-z A-Z")
    until(lambda: is_raw(shell))
    shell.sendline("word")
    shell.expect("GOT-WORD\r\n")


def test_typed_ahead_lines_and_end_of_file_arrive(project):
    terminal = supervised(project, "cat > typed")
    terminal.send("one\n\x04")
    assert ended(terminal) == 0
    assert project.wait_for("typed") == "one"


def test_resize_reaches_the_agent(project):
    terminal = supervised(project, f'trap "stty size; exit" WINCH; echo up; {LOOP}')
    terminal.expect("up\r\n")
    terminal.setwinsize(41, 97)
    terminal.expect("41 97")


def test_closed_terminal_ends_the_run_in_good_order(project, landlock_alone):
    terminal = supervised(project, "echo $$ > pid; while :; do echo noise; sleep .05; done", "--hold", "card")
    pid = project.wait_for("pid")
    terminal.ptyproc.fileobj.close()
    until(lambda: project.cli("verify", "last", "--require", "interrupted").code == 0)
    assert not is_alive(pid)
    assert (project.locks / "card.lock").read_text() == ""


def test_agent_cannot_suspend_the_supervisor_to_outlast_its_limit(project):
    shell = open_shell(project)
    shell.sendline("supervisor run --timeout 1s -- sh -c 'kill -TSTP $$'; echo status-$?")
    shell.expect("status-124")


def test_terminal_is_put_back_after_an_agent_that_left_it_raw(project):
    shell = open_shell(project)
    shell.sendline(f"supervisor run -- {sys.executable} -c 'import os, tty; tty.setraw(0); os.abort()'")
    shell.expect("UNCHECKED")
    assert not is_raw(shell)


def test_slow_first_scan_shows_a_progress_bar(project):
    with open(project.root / "weights", "wb") as file:
        file.truncate(3 << 30)
    terminal = supervised(project, "true")
    terminal.expect("reading the workspace")
    terminal.expect("of 1 file")
    terminal.sendintr()
    assert ended(terminal) == 125
