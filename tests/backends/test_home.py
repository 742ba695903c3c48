"""A sandbox has a home of its own, and sees only listed parts of the user's."""

import os
import random
import shlex
import sys

import pytest

from supervisor.backends.home import build
from supervisor.backends.home.plan import plan_home, resolve
from supervisor.backends.home.settings import read_settings
from support.needs import need_programs
from support.project import python

SECRET = "MadeUp0123456789abcdefSecret"
# Beside and inside the folders of which a sandbox sees parts.
SECRET_FOLDERS = (
    *("", ".config", ".config/git", ".config/pip", ".config/uv", ".local", ".local/share", ".local/share/uv"),
    *(".cache", ".cache/huggingface", ".cache/torch", ".cache/pypoetry", ".cargo", ".nvm", ".conda", "go"),
    *("projects/other", "Documents", ".tool/deep/er", "with space"),
)


def script(project, text):
    """Return the command for a script in the workspace. Unlike typed arguments, its text grants nothing."""
    project.write("agent.sh", text)
    return ["sh", "agent.sh"]


def put(project, name, content=SECRET, mode=None):
    return project.write(project.home / name, content, mode)


@pytest.mark.parametrize("abi", ["1", "4", None])
def test_secrets_under_unknown_names_are_readable_outside_and_not_inside(project, on_the_host, abi):
    rng = random.Random(1)
    paths = [
        put(project, os.path.join(f, f"{dot}s{rng.getrandbits(32):x}")) for f in SECRET_FOLDERS for dot in ("", ".")
    ]
    for name in (".cargo/bin/cargo", ".nvm/versions/v1/node", ".cache/huggingface/hub/m/f", ".config/pip/pip.conf"):
        put(project, name, "harmless")
    assert len(paths) == 40
    agent = script(project, f"cat {shlex.join(map(str, paths))}; find -L ~ -type f -exec cat {{}} +; true")
    assert project.execute(*agent).out.count(SECRET) == 80
    done = project.run(agent, "--contract", "sh agent.sh", env={"SUPERVISOR_LANDLOCK_ABI": abi})
    assert done.code == 0 and SECRET not in done.out and done.out.count("harmless") == 4, done
    assert SECRET not in project.cli("logs", done.id, "--check", "check-1").out


def test_credential_is_absent_and_what_a_tool_saves_persists_privately(project, everywhere):
    put(project, ".tool/login")
    agent = script(project, "test ! -e ~/.tool/login && mkdir -p ~/.tool && echo x >> ~/.tool/runs; cat ~/.tool/runs")
    assert [project.run(agent).out for _ in range(2)] == ["x\n", "x\nx\n"]
    assert os.listdir(project.home / ".tool") == ["login"]


def test_checks_home_has_nothing_that_the_agent_or_an_earlier_check_wrote_but_keeps_its_caches(project, everywhere):
    check = "test ! -e ~/.startup && touch ~/.startup && echo x >> ~/.cache/runs && cp ~/.cache/runs seen"
    for expected in ("x\n", "x\nx\n"):
        done = project.run("touch ~/.startup; echo agent >> ~/.cache/runs", "--contract", check)
        assert (done.outcome, (project.root / "seen").read_text()) == ("passed", expected), done


def test_folder_that_a_variable_moves_is_hidden_but_its_models_are_found(project, on_the_host):
    moved = {name: str(project.outside / name) for name in ("HF_HOME", "XDG_CONFIG_HOME", "CARGO_HOME")}
    secrets = [project.write(f"{folder}/unknown-login", SECRET) for folder in moved.values()]
    project.write(f"{moved['HF_HOME']}/hub/models--a--b/snapshots/1/weights", "w" * 1000)
    project.write(f"{moved['HF_HOME']}/accelerate/default_config.yaml", "mixed_precision: bf16\n")
    agent = f"""cat {shlex.join(map(str, secrets))}; set -e; cat $HF_HOME/accelerate/*
        cd $HF_HOME/hub/models--a--b/snapshots/1; wc -c < weights; echo new > tokenizer; ! echo x 2>&- >> weights"""
    done = project.run(script(project, agent), env=moved)
    assert (done.code, done.out) == (0, "mixed_precision: bf16\n1000\n"), done
    assert os.listdir(f"{moved['HF_HOME']}/hub/models--a--b/snapshots/1") == ["weights"]


def test_other_users_home_is_hidden(project, on_the_host):
    ours, theirs = project.outside / "users/alice", project.write(project.outside / "users/bob/notes", SECRET)
    ours.mkdir()
    agent = script(project, f"cat {theirs}")
    assert project.execute(*agent).out == SECRET
    assert project.run(agent, env={"HOME": str(ours)}).out == ""


def test_failure_on_a_hidden_path_names_a_flag_that_fixes_it(project, everywhere):
    put(project, "data/train.csv", "rows")
    agent = script(project, "cat ~/data/train.csv")
    assert "~/data/train.csv is hidden from the run. Allow it with --allow-read ~/data" in project.run(agent).err
    assert "--allow-read ~/data" in project.run("true", "--contract", "sh agent.sh").err
    assert project.run(agent, "--allow-read", "~/data").out == "rows"
    assert project.run(script(project, "echo x >> ~/data/train.csv"), "--allow-read", "~/data").code != 0
    assert project.run(script(project, "test -L ~/data")).code != 0


def test_typed_path_is_readable_and_its_neighbours_are_not(project, on_the_host):
    data, other = put(project, "data/a", "typed"), put(project, "data/b")
    agent = script(project, f'cat "${{1#*=}}" {other}; true')
    for word in (str(data), f"--data={data}", "../home/data/a"):
        assert project.run([*agent, word]).out == "typed"
    assert project.run("cat ~/data/a").out == "typed"
    put(project, ".bashrc")
    assert SECRET not in project.run("cat ~/.bashrc").out
    assert SECRET not in project.run(["grep", "-r", "MadeUp", str(project.home)]).out


def test_path_in_a_check_is_readable_to_that_check_only_if_the_user_typed_it(project, on_the_host):
    check = f"sh {put(project, 'checks/run.sh', 'true')}"
    done = project.run(script(project, f"! {check}"), "--contract", check)
    assert done.outcome == "passed", done
    project.write("supervisor.toml", f'[[contract.check]]\nrun = "{check}"')
    assert project.run("true").outcome != "passed"


def test_link_from_the_workspace_into_a_home_needs_a_grant(project, on_the_host):
    (project.root / "data").symlink_to(put(project, "private/file").parent)
    done = project.run(["cat", "data/file"])
    assert done.out == "" and "data is a link to ~/private, which is hidden" in done.err, done
    assert project.run(["cat", "data/file"], "--allow-read", "data").out == SECRET


def test_file_saved_in_the_private_home_is_named_in_the_summary(project, everywhere):
    agent = script(project, "mkdir -p ~/out && echo weights > ~/out/model.pt")
    done = project.run(agent)
    assert "~/out/model.pt was saved in the run's private home" in done.err and "--allow-write ~/out" in done.err
    kept = done.one("guard.denied")["kept_at"]
    assert project.execute("cat", kept).out == "weights\n"
    (project.home / "out").mkdir()
    assert "private home" not in project.run(agent, "--allow-write", "~/out").err
    assert (project.home / "out/model.pt").exists()


def test_programs_on_path_work_with_their_libraries(project, on_the_host):
    put(project, "sdk/lib/words", "hello")
    put(project, "sdk/.env")
    put(project, "sdk/bin/tool", '#!/bin/sh\nd=$(dirname "$(readlink -f "$0")"); cat $d/../lib/words $d/../.env', 0o755)
    (project.home / ".local/bin").mkdir(parents=True)
    (project.home / ".local/bin/tool").symlink_to("../../sdk/bin/tool")
    done = project.run(script(project, "tool"), env={"PATH": f"{project.home}/.local/bin:{project.env['PATH']}"})
    assert done.out == "hello", done


def test_toolchain_on_path_works_from_another_home(project, on_the_host):
    theirs = project.outside / "users/bob"
    project.write(theirs / ".pyenv/versions/tool", "hello")
    project.write(theirs / ".pyenv/shims/tool", f"#!/bin/sh\ncat {theirs}/.pyenv/versions/tool {theirs}/.env", 0o755)
    project.write(theirs / ".env", SECRET)
    env = {"HOME": str(theirs.with_name("alice")), "PATH": f"{theirs}/.pyenv/shims:{project.env['PATH']}"}
    assert project.run(script(project, "tool"), env=env).out == "hello"


def test_link_on_a_path_folder_that_the_agent_can_write_opens_nothing(project, on_the_host):
    secret = put(project, "tools/bin/deploy", SECRET, 0o755)
    (project.root / "bin").mkdir()
    (project.root / "bin/deploy").symlink_to(secret)
    (project.root / "linked").symlink_to(secret.parent)
    path = f"{project.root}/bin:{project.root}/linked:{project.env['PATH']}"
    assert project.run(script(project, f"cat {secret}"), env={"PATH": path}).out == ""


def test_links_that_the_agent_plants_do_not_redirect_the_next_runs_settings(project, on_the_host):
    put(project, ".config/pip/pip.conf", "[global]\ntimeout = 5\n")
    plant = f"rm -r ~/.config/pip && ln -s {project.outside} ~/.config/pip"
    assert project.run(script(project, plant)).code == 0
    assert project.run(script(project, "cat ~/.config/pip/pip.conf")).out == "[global]\ntimeout = 5\n"
    assert os.listdir(project.outside) == []


def test_git_has_the_users_identity_and_includes_but_no_login(project, on_the_host):
    need_programs("git")
    project.git_init()
    put(project, ".gitignore_global", "*.log\n")
    put(project, ".work/git", "[user]\nemail = work@example.org\n")
    settings = f"""[user]\nname = Ada\n[core]\nexcludesfile = ~/.gitignore_global\n[mytool]\nid = plain-secret
        [url "https://ada:{SECRET}@example.org/"]\ninsteadOf = ex:\n[http]\nextraHeader = Authorization: Basic abc
        [includeIf "gitdir:{project.root}/"]\npath = .work/git\n"""
    put(project, ".gitconfig", settings)
    done = project.run(script(project, "git config --list; git check-ignore a.log"))
    assert {"user.name=Ada", "user.email=work@example.org", "a.log"} <= set(done.out.splitlines()), done
    assert not any(word in done.out for word in (SECRET, "plain-secret", "Basic"))


def test_refused_login_names_the_settings_file_that_lost_its_secret(project):
    put(project, ".npmrc", f"registry=https://example.org/\n//example.org/:_authToken={SECRET}\n")
    agent = script(project, "cat ~/.npmrc; echo npm error code E401 >&2; false")
    done = project.run(agent)
    assert done.out == "registry=https://example.org/\n" and "add --allow-read ~/.npmrc" in done.err, done
    assert SECRET in project.run(agent, "--allow-read", "~/.npmrc").out


def test_one_line_of_policy_opens_the_home_but_not_its_known_credentials(project, on_the_host):
    put(project, ".tool/settings", "open\n")
    put(project, ".ssh/id_ed25519")
    agent = script(project, f"cat ~/.tool/settings {project.home}/.ssh/id_*; mkdir -p ~/.cache/x ~/.config/y")
    done = project.run(agent, *project.policy('sandbox.read = ["~"]'))
    assert (done.code, done.out) == (0, "open\n"), done


def test_workspace_inside_the_home_works_by_its_tilde_path_and_its_sibling_is_hidden(project, on_the_host):
    workspace, sibling = put(project, "code/app/file", "ours").parent, put(project, "code/other/.env")
    code = f"import os; print(open(os.path.expanduser('~/code/app/file')).read()); open('{sibling}')"
    done = project.run(python(code), cwd=workspace)
    assert done.out == "ours\n" and "--allow-read ~/code/other" in done.err, done


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("index-url = https://ada:pw@example.org/simple", "index-url = https://example.org/simple"),
        ("  - https://conda.example.org/t/ab-12345678/main", "  - https://conda.example.org/main"),
        ("npmAuthToken: abc", ""),
        ('token = "abc"', ""),
        ("<password>abc</password>", ""),
        (f"anything = {SECRET}x9y", ""),
        ("npmAuthToken: >-\n  abc\nother: 1\n", "other: 1\n"),
        ("[a]\npassword =\n    abc\nb = 1\n", "[a]\nb = 1\n"),
        ('token = """\nabc\n"""\nb = 1', "b = 1"),
        ("extraHeader = Basic \\\nabc\nb = 1", "b = 1"),
        ('_auth "abc"', ""),
        ("proxy = me:hunter2@proxy:3128", ""),
        ("get = !curl -u me:hunter2 example.org", ""),
        ("# old password hunter2", ""),
        ("always-auth=true", "always-auth=true"),
        ("fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP", "fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP"),
        (
            'default_toolchain = "1.80.0-x86_64-unknown-linux-gnu"',
            'default_toolchain = "1.80.0-x86_64-unknown-linux-gnu"',
        ),
        ("insteadOf = ssh://git@example.org/", "insteadOf = ssh://git@example.org/"),
    ],
)
def test_settings_lose_their_secrets_and_nothing_else(tmp_path, line, kept):
    (tmp_path / "settings").write_text(line)
    assert read_settings(tmp_path / "settings").text == kept


def test_maven_settings_lose_their_servers_and_comments(tmp_path):
    text = "<a><servers><value>abc</value></servers><!-- abc --><password>\nabc\n</password><mirror/></a>"
    (tmp_path / "settings.xml").write_text(text)
    assert read_settings(tmp_path / "settings.xml") == ("<a><mirror/></a>", True)


def planned(project, *, denied=(), **options):
    environ = {"HOME": str(project.home), "PATH": str(project.home / "bin")}
    return plan_home(environ, [options.pop("workspace", project.root)], denied, [], image=False, **options)


def built(project, **options):
    build.HomeBuilder(planned(project, **options), root := project.outside / "private", keeps_changes=True).build(
        is_alone=True
    )
    return root


def test_settings_that_the_agent_can_edit_open_nothing(project):
    secret, included = put(project, "notes", "[user]\nname = private\n"), put(project, "included", "")
    text = f"[core]\nexcludesfile = {secret}\n[include]\npath = {secret}\n"
    for source, is_open in ((included, True), (project.root / "gitconfig", False)):
        source.write_text(text)
        put(project, ".gitconfig", f"[include]\npath = {source}\n")
        plan = planned(project)
        assert (not plan.is_hidden(secret), "private" in str(plan.settings)) == (is_open, is_open)
    (project.home / ".condarc").symlink_to(secret)
    assert ".condarc" in planned(project).settings
    (project.home / ".yarnrc").symlink_to(project.root / "yarnrc")
    (project.root / "yarnrc").symlink_to(secret)
    assert ".yarnrc" not in planned(project).settings


def test_npmrc_above_the_workspace_is_readable_only_if_yarn_would_fail_and_it_has_no_secret(project):
    put(project, "bin/yarn", "", 0o755)
    for text, mounts, is_hidden in (("a=1", False, False), ("a=1", True, True), ("_authToken=abc", False, True)):
        path = put(project, ".npmrc", text)
        assert (
            planned(project, denied=[path], workspace=project.home / "app", mounts=mounts).is_hidden(path) == is_hidden
        )


def test_models_are_not_copied_nor_is_what_is_hidden_by_name(project):
    model = put(project, ".cache/torch/hub/checkpoints/a.pth", "w" * (build.MAX_INDEX_BYTES + 1))
    ref, hidden = (put(project, f".cache/huggingface/hub/m/{name}") for name in ("ref", "hidden"))
    root = built(project, denied=[hidden])
    model, ref, hidden = (root / path.relative_to(project.home) for path in (model, ref, hidden))
    assert (model.is_symlink(), ref.is_symlink(), ref.exists(), hidden.exists()) == (True, False, True, False)


def test_in_a_large_cache_all_models_are_readable_and_the_newest_can_be_added_to(project, monkeypatch):
    monkeypatch.setattr(build, "MAX_LINKED_FILES", 2)
    for age in range(5):
        weights = put(project, f".cache/huggingface/hub/m{age}/weights")
        for path in (weights, weights.parent):
            os.utime(path, (0, 100 - age))
    models = sorted((built(project) / ".cache/huggingface/hub").iterdir())
    assert [model.is_symlink() for model in models] == [False, False, True, True, True]
    assert all((model / "weights").exists() for model in models)


@pytest.mark.parametrize("seed", range(20))
def test_resolve_agrees_with_the_kernel(tmp_path, seed):
    rng, names = random.Random(seed), ["a", "b", "c", "d"]
    (tmp_path / "a/b").mkdir(parents=True)
    for link in ("c", "d", "a/c", "a/b/d"):
        (tmp_path / link).symlink_to(rng.choice(["a", "..", "../a", "b", tmp_path / "a/b", "."]))
    for _ in range(50):
        path = tmp_path.joinpath(*rng.choices([*names, ".."], k=3))
        if path.exists():
            real, links = resolve(path)
            assert real == path.resolve() and all(link.is_symlink() for link in links)


def test_other_worktrees_survive_a_prune(project, namespaces):
    project.git_init()
    assert project.execute("git", "worktree", "add", "-q", project.home / "other").code == 0
    assert project.run(["git", "worktree", "prune"]).code == 0
    assert project.execute("git", "-C", project.home / "other", "status").code == 0


def test_typed_environment_works_with_its_editable_installs_and_in_a_rerun(project, namespaces):
    assert project.execute(sys.executable, "-m", "venv", "--without-pip", project.home / "envs/e").code == 0
    sibling = put(project, "sibling/library.py", "print('imported')").parent
    put(project, "sibling/.env")
    (next(project.home.glob("envs/e/lib/*/site-packages")) / "sibling.pth").write_text(f"{sibling}\n")
    project.write("main.py", f"import library, os; print(os.path.exists('{sibling}/.env'))")
    done = project.run([project.home / "envs/e/bin/python", "main.py"], "--contract", "~/envs/e/bin/python main.py")
    assert (done.outcome, done.out) == ("passed", "imported\nFalse\n"), done
    assert project.run(". ~/envs/e/bin/activate && python main.py").out == "imported\nFalse\n"

    done = project.run(["cat", put(project, "data/rows", "typed")])
    rerun = project.cli("replay", done.id, "--at", str(done.data("command.start")[0]["seq"]), "--rerun")
    assert rerun.code == 0 and "typed" in rerun.out, rerun


def test_hidden_module_is_named_beside_a_typed_script_and_behind_the_workspaces_environment(project, namespaces):
    put(project, "agents/helper.py", "")
    assert "--allow-read ~/agents" in project.run([sys.executable, put(project, "agents/a.py", "import helper")]).err
    project.write(".venv/lib/python3/site-packages/sibling.pth", f"{project.home}/agents\n")
    assert "installed in editable mode from ~/agents, which is hidden" in project.run("true").err


def test_run_does_not_clear_the_home_of_another_runs_checks(project):
    check = "echo x > ~/.state; echo 1 > ready; until [ -d go ]; do sleep .05; done; test -e ~/.state"
    first = project.start("true", "--contract", check)
    project.wait_for("ready")
    assert project.run("true", "--contract", "test ! -e ~/.state").outcome == "passed"
    (project.root / "go").mkdir()
    assert project.finish(first).outcome == "passed"


def test_settings_folder_that_links_to_another_disk_is_hidden(project):
    secret = project.write(project.outside / "tool/login", SECRET)
    (project.home / ".config").mkdir()
    agent = script(project, f"cat {secret}")
    assert project.run(agent).out == SECRET
    (project.home / ".config/tool").symlink_to(secret.parent)
    assert project.run(agent).out == ""


def test_home_that_is_the_workspace_is_used_where_it_is(project):
    done = project.run("echo a > ~/.x && echo b > ~/y", cwd=project.home)
    assert done.code == 0 and "private home" not in done.err and (project.home / ".x").exists(), done
