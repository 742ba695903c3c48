import pytest


def test_protected_link_protects_what_it_leads_to(project, landlock_alone):
    project.write("real/t.py", "1")
    (project.root / "link").symlink_to("real")
    assert project.run("echo 2 > link/t.py", "--protect", "link", "--contract", "true").outcome == "void"


def test_pattern_that_matches_nothing_is_named(project):
    project.write("tests/t.py", "1")
    said = project.run("true", "--protect", "test/", "--protect", "tests/", "--protect", "*.py").err
    assert (said.count("matches nothing"), '"test/" matches nothing' in said) == (1, True)


@pytest.mark.parametrize("how", ["ignored", "linked"])
def test_hook_setting_is_watched_though_ignored_or_behind_a_link(project, landlock_alone, how):
    project.write("supervisor.toml", 'record.ignore = [".claude/"]' if how == "ignored" else "")
    (project.root / ".claude").mkdir()
    if how == "linked":
        (project.root / ".claude/settings.json").symlink_to(project.write("scripts/s.json", ""))
    assert project.run("echo {} > .claude/settings.json").findings("hook-setting")
