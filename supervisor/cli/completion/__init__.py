from pathlib import Path
from typing import Annotated

import typer

from ... import text
from ..options import Texts
from ..shared import choice, write

SHELLS = ("bash", "zsh", "fish")


def completion(
    shell: Annotated[str, typer.Argument(metavar="bash|zsh|fish", help="Your shell.")],
    typed: Annotated[Texts, typer.Argument(hidden=True)] = None,
) -> None:
    """Print the script that completes commands, flags, runs and presets in a shell.

    \b
    Examples:
      supervisor completion bash >> ~/.bashrc
      supervisor completion zsh >> ~/.zshrc
      supervisor completion fish >> ~/.config/fish/config.fish
    """
    shell = choice(Path(shell).name, SHELLS, "completion")
    if not typed:
        write(Path(__file__).with_name(f"supervisor.{shell}").read_bytes())
        return
    # The scripts stay in people's files for years, so this exchange is released: a line that says what the shell
    # should add (`files`, `folders`, `programs` or `nothing`), then WORD TAB REMARK for each of ours.
    from .offers import offer, split_line

    found = offer(split_line(typed[0])[1:] if shell == "bash" else typed)
    words = "".join(f"{word}\t{text.printable(text.shorten(remark, 70))}\n" for word, remark in found.words.items())
    write(f"{found.also}\n{words}")
