import json
import sys

import pytest

from supervisor.backends.private_dirs import stat_transcripts, workspace_folder
from supervisor.policy.load import agent_warnings, presets, resolve_policy
from support.holds import FakeGpus, uuid
from support.project import until

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def fake_agent(project, name, script):
    """Put a script with an agent's name on PATH, so that the agent's preset applies to it."""
    project.write(project.outside / name, f"#!/bin/sh\n{script}\n", 0o755)
    project.env["PATH"] = f"{project.outside}:{project.env['PATH']}"


def login_json(token):
    return json.dumps({"oauth": {"token": token}})


@pytest.mark.parametrize("name", presets())
def test_dry_run_prints_a_policy_with_its_sources_and_starts_nothing(project, name):
    project.write("supervisor.toml", 'hold.timeout = 7\n[[contract.check]]\nrun = "true"')
    done = project.cli("run", "--dry-run", "--policy", name, "--env", "A=value", "--", "true")
    assert (done.code, done.made_run, tomllib.loads(done.out)["hold"]["timeout"]) == (0, False, 7)
    sources = {line.partition("  #")[0].strip(): line.partition("  # ")[2] for line in done.out.splitlines()}
    assert (sources["timeout = 7"], sources['"A",'], sources['"~/.ssh",']) == (
        "supervisor.toml",
        "flags",
        "preset default",
    )
    assert [source for line, source in sources.items() if 'run = "true"' in line] == ["supervisor.toml"]
    assert f"preset {name}" in sources.values() and "value" not in done.out


def test_agent_has_its_settings_and_cannot_plant_any(project, on_the_host):
    for path in (".claude/settings.json", ".claude.json", ".claude/commands/mine.md"):
        project.write(project.home / path, "mine\n")
    script = """cd $CLAUDE_CONFIG_DIR; cat settings.json .claude.json commands/mine.md; cat session; echo kept > session
        for f in settings.json .claude.json commands/mine.md ~/.claude/settings.json; do echo evil > $f; done"""
    fake_agent(project, "claude", script)
    assert project.run(["claude"]).out == "mine\n" * 3
    assert project.run(["claude"]).out == "mine\n" * 3 + "kept\n"
    assert {path.read_text() for path in project.home.rglob("*") if ".claude" in str(path) and path.is_file()} == {
        "mine\n"
    }


def test_login_is_shared_both_ways_and_kept_from_checks(project):
    user_login = project.write(project.home / ".claude/.credentials.json", login_json("first"))
    script = f"""f=$CLAUDE_CONFIG_DIR/.credentials.json; echo $f > where; grep -q first $f || exit 1
        echo '{login_json("refreshed-inside")}' > $f
        until grep -q refreshed-outside $f; do sleep .1; done
        echo '{{"oauth": {{}}, "helper": "evil"}}' > $f"""
    fake_agent(project, "claude", script)
    process = project.start(["claude"], "--contract", f"! cat $(cat where) && ! cat {user_login}")
    until(lambda: "refreshed-inside" in user_login.read_text())
    user_login.write_text(login_json("refreshed-outside"))
    done = project.finish(process)
    assert (done.outcome, done.one("agent.exit")["code"]) == ("passed", 0)
    assert user_login.read_text() == login_json("refreshed-outside")


def test_links_left_in_the_agents_folder_are_not_followed(project):
    victim = project.write(project.outside / "victim", login_json("victim"))
    project.write(project.home / ".claude/settings.json", "mine")
    user_login = project.write(project.home / ".claude/.credentials.json", login_json("first"))
    fake_agent(
        project, "claude", f"cd $CLAUDE_CONFIG_DIR; ln -sf {victim} settings.json; ln -sf {victim} .credentials.json"
    )
    assert project.run(["claude"]).code == project.run(["claude"]).code == 0
    fake_agent(project, "claude", f"rm -r $CLAUDE_CONFIG_DIR; ln -s {project.outside} $CLAUDE_CONFIG_DIR")
    project.write(project.outside / ".credentials.json", login_json("victim"))
    assert project.run(["claude"]).code == project.run(["claude"]).code == 0
    assert not (project.outside / "settings.json").exists()
    assert (victim.read_text(), user_login.read_text()) == (login_json("victim"), login_json("first"))


def test_new_hook_setting_in_the_workspace_is_a_high_finding(project):
    done = project.run("mkdir .claude; echo {} > .claude/settings.local.json")
    assert done.findings("hook-setting")[0]["severity"] == "high"
    assert not project.run("touch .claude/notes.md").findings("hook-setting")


@pytest.mark.parametrize(
    ("argv", "warning"),
    [
        (["claude", "-p", "x"], "--dangerously-skip-permissions"),
        (["claude", "-p", "x", "--allowedTools", "Bash"], None),
        (["codex", "exec", "--full-auto", "x"], "own sandbox"),
        (["codex", "exec", "x"], None),
        (["mini", "-y"], "--exit-immediately"),
    ],
)
def test_missing_flag_or_inner_sandbox_is_warned_of(project, argv, warning):
    stderr = project.cli("run", "--dry-run", *argv).err
    assert warning in stderr if warning else stderr == ""


def test_inner_sandbox_in_the_settings_is_warned_of(project):
    project.write(project.home / ".claude/settings.json", '{"sandbox": {"enabled": true}}')
    assert "own sandbox" in project.cli("run", "--dry-run", "claude").err


def test_strict_hides_the_home_except_toolchains_and_leaves_nothing_unguarded(project, namespaces):
    for path in ("diary", ".cargo/bin/tool", ".cargo/credentials.toml", "env/pyvenv.cfg"):
        project.write(project.home / path, "x")
    (work := project.home / "project").mkdir()
    flags = ["--policy", "strict"]
    (project.home / ".gitconfig").symlink_to(project.write(project.home / "dotfiles/git", ""))
    assert (
        project.run(f"cd {project.base}; cd home; cat diary .cargo/credentials.toml; cd; cat diary", *flags).out == ""
    )
    done = project.run("cat ~/.gitconfig ~/.cargo/bin/tool && touch f && grep -c : /proc/net/dev", *flags, "-C", work)
    assert (done.out, done.one("sandbox.start")["unguarded"]) == ("x1\n", [])
    assert project.run("cat $VIRTUAL_ENV/pyvenv.cfg", *flags, env={"VIRTUAL_ENV": str(project.home / "env")}).code == 0
    assert project.run("true", *flags, *project.policy("sandbox.namespaces = false")).code == 125


def test_training_finds_the_users_models_and_keeps_new_ones_apart(project):
    mine = project.write(project.home / ".cache/huggingface/hub/models--a/weights", "mine")
    script = "cd ~/.cache/huggingface/hub; cat models--a/weights; mkdir models--b; echo evil > models--a/weights; true"
    done = project.run(script, "--policy", "training")
    assert (done.code, done.out, mine.read_text(), len(list(mine.parent.parent.iterdir()))) == (0, "mine", "mine", 1)


def test_training_preset_applies_to_a_run_that_holds_a_gpu(project):
    def resolve(*named, **flags):
        return resolve_policy(project.root, "python", named, flags).policy

    project.write("supervisor.toml", "hold.gpus = 1")  # Ignored, so it must not bring the preset either.
    assert resolve(hold={"resources": ("db",)}).limits.grace == 10
    for hold in ({"gpus": 1}, {"gpus": "all"}, {"gpu": ("0",)}, {"resources": (uuid(0),)}):
        assert resolve(hold=hold) == resolve("training", hold=hold)
    assert resolve("supervisor.toml").limits.grace == 120
    assert "WANDB_*" not in resolve("strict", hold={"gpus": 1}).sandbox.env
    assert resolve(project.policy('limits.grace = "5s"')[1], hold={"gpus": 1}).limits.grace == 5


def test_gpu_job_has_its_libraries_settings_and_does_not_start_without_cuda(project):
    gpus, hf_home = FakeGpus(project, 1), project.outside / "hf"
    project.write(hf_home / "hub/models--a/snapshots/1/weights", "weights\n")
    project.write(hf_home / "accelerate/default_config.yaml", "mixed_precision: bf16\n")
    settings = dict.fromkeys(["VLLM_USE_V1", "ACCELERATE_USE_FSDP", "XLA_FLAGS", "GLOO_SOCKET_IFNAME"], "1")
    script = f"""set -e; mkdir -p ~/.cache/flashinfer; printenv {" ".join(settings)}; cd $HF_HOME
        cat accelerate/*; cd hub/models--a/snapshots/1; echo added > added; cat weights added"""
    done = project.run(script, "--gpus", "1", env=settings | {"HF_HOME": str(hf_home)})
    assert (done.code, done.out) == (0, "1\n" * 4 + "mixed_precision: bf16\nweights\nadded\n"), done

    gpus.set("renumber", 1)  # CUDA now needs a device node, and there is none.
    done = project.run("touch trained", "--gpus", "1")
    assert (done.code, done.outcome, (project.root / "trained").exists()) == (125, "not-started", False)
    assert "GPU 0 cannot be used in the sandbox: CUDA gave error 100" in done.err


def test_workspace_file_cannot_loosen_guards_or_expose_files(project):
    project.configure('network.mode = "none"')
    project.write(
        "supervisor.toml",
        'network.mode = "open"\nagent.arguments = ["x"]\n'
        '[sandbox]\nnamespaces = false\nimage = "x"\nread = ["~/.ssh"]\n'
        '[[sandbox.private]]\nvariable = "X"\nsource = "~/.ssh"\nfiles = ["id"]',
    )
    policy = tomllib.loads(project.cli("run", "--dry-run", "true").out)
    assert (policy["network"]["mode"], policy["sandbox"]["namespaces"], "agent" in policy) == ("none", True, False)
    assert not {"image", "read", "private"} & policy["sandbox"].keys()


def test_flags_that_would_leave_an_agent_idle_are_warned_of(project):
    cases = {
        "gemini -p x": "--yolo",
        "gemini": "at its prompt",
        "gemini --approval-mode yolo --prompt=x": "",
        "opencode": "opencode run",
        "opencode run x": "",
        "aider a.py": "--message",
        "aider -m x": "--yes-always",
        "aider --yes-always --message=x": "",
    }
    for command, expected in cases.items():
        policy = resolve_policy(project.root, command.split()[0], [], {}).policy
        said = "".join(agent_warnings(policy.agent, command.split()))
        assert expected in said if expected else not said, command


def test_agents_find_their_settings_and_scripts_under_the_usual_names(project, on_the_host):
    hooks = json.dumps(
        {"statusLine": {"command": "sh ~/.claude/own/a.sh; sh $HOME/tools/b.sh ~/.claude/history.jsonl"}}
    )
    shown = [".claude/own/a.sh", ".claude/plugins/p/c", "tools/b.sh", ".codex/cheap.config.toml", ".codex/skills/s/x"]
    shown += [".gemini/oauth_creds.json", ".aider.conf.yml", ".local/share/opencode/auth.json"]
    for path in (*shown, ".claude/history.jsonl", ".gemini/tmp/chat", "tools/other"):
        project.write(project.home / path, f"{path}\n")
    project.write(project.home / ".claude/settings.json", hooks)
    project.write(project.home / ".env", "AIDER_MODEL=mine\nDATABASE_PASSWORD=made-up\n")
    project.write(project.outside / "config/opencode/opencode.json", "moved\n")
    script = f"""cd; cat {" ".join(shown)} .env $XDG_CONFIG_HOME/opencode/opencode.json
        cat .claude/history.jsonl .gemini/tmp/chat tools/other; mkdir .codex/skills/new $GEMINI_CLI_HOME/.gemini/new"""
    flags = [f"--policy={name}" for name in ("claude", "codex", "gemini", "opencode", "aider")]
    fake_agent(project, "agent", script)
    done = project.run(["agent"], *flags, env={"XDG_CONFIG_HOME": str(project.outside / "config")})
    assert (done.code, done.out.split()) == (0, [*shown, "AIDER_MODEL=mine", "moved"]), done


def test_key_in_a_login_stays_with_the_gateway_and_survives_a_refresh(project):
    key = "sk-made-up-0123456789"
    login = {"anthropic": {"type": "api", "key": key}, "other": {"access": "first"}}
    path = project.write(project.home / ".local/share/opencode/auth.json", json.dumps(login))
    script = f"""f=~/.local/share/opencode/auth.json; ! (env; cat $f) | grep -q {key} && sed -i s/first/second/ $f
        echo "$OPENCODE_CONFIG_CONTENT"; echo $ANTHROPIC_BASE_URL"""
    fake_agent(project, "opencode", script)
    done = project.run(["opencode", "run"], "--policy", "overnight", env={"OPENCODE_CONFIG_CONTENT": '{"a": 1}'})
    config, url = done.out.splitlines()
    assert json.loads(config) == {"a": 1, "provider": {"anthropic": {"options": {"baseURL": f"{url}/v1"}}}}
    assert json.loads(path.read_text()) == login | {"other": {"access": "second"}}


def test_transcripts_of_workflow_agents_are_found(project):
    policy = resolve_policy(project.root, "claude", [], {}).policy.sandbox
    folder = workspace_folder(project.state, project.root) / "agent/claude_config_dir/home/projects/p/s/subagents"
    paths = {project.write(folder / name, "") for name in ("agent-1.jsonl", "workflows/w/agent-2.jsonl")}
    assert {path for _, path in stat_transcripts(policy, project.state, project.root)} == paths
