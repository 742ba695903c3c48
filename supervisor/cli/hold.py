import os
import signal
from pathlib import Path

from ..console import notice
from ..errors import UsageError
from .interrupting import die_of_ctrl_c
from .options import Command, Gpu, Gpus, Holder, HoldTimeout, Purpose, Resources
from .shared import settings


def hold(
    command: Command = None,
    gpus: Gpus = None,
    gpu: Gpu = None,
    hold: Resources = None,
    holder: Holder = None,
    purpose: Purpose = None,
    hold_timeout: HoldTimeout = None,
) -> int:
    """Wait your turn for GPUs or named resources, then run your own command with no sandbox.

    Exits as the command does; 75 if a hold stayed busy.

    \b
    Example:
      supervisor hold --gpus 1 --purpose "lora sweep" -- python train.py
    """
    options = {name: value for name, value in locals().items() if name != "command"}
    from ..holds.folder import choose_folder
    from ..holds.handing import cuda_variables
    from ..holds.label import Label
    from ..holds.taking import Patience, take
    from ..holds.wanted import resolve_wanted
    from ..policy.flags import flag_layer
    from ..policy.schema import Policy
    from ..runner.program import find_program
    from ..runner.unguarded import UnguardedCommand

    if not command or not command[0]:
        raise UsageError("there is no command to run. Put it after two dashes: supervisor hold --gpus 1 -- bash")
    chosen, policy = settings(), Policy.model_validate(flag_layer(options, Path()))
    if not (policy.hold.gpus or policy.hold.gpu or policy.hold.resources):
        raise UsageError("there is nothing to hold. Add --gpus N, --gpu ID or --hold NAME.")
    program = find_program(command[0], Path.cwd(), os.environ.get("PATH", os.defpath))
    # Before the driver is loaded, which does not survive a fork.
    waiting = UnguardedCommand(command, program, policy.limits.grace)
    folder = choose_folder(chosen.lock_dir)
    wanted = resolve_wanted(policy.hold, folder, os.environ)
    label = Label.ours(policy.hold.holder, policy.hold.purpose or os.path.basename(command[0]), None)
    with take(wanted, folder, chosen.gpu_ignore, label, Patience(policy.hold.timeout, tell=notice)) as held:
        variables = cuda_variables([card.index for card in held.gpus]) if held.gpus else {}
        code = waiting.run(variables | held.announcement, held.fds)
    if code == 128 + signal.SIGINT and waiting.interrupted:
        die_of_ctrl_c()
    return code
