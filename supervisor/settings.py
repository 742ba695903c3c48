"""`SUPERVISOR_*` variables: facts about this machine and user, as opposed to a run's policy."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .errors import UsageError

Folder = Annotated[Path, AfterValidator(lambda path: Path(os.path.realpath(os.path.expanduser(path))))]
Level = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda text: text.lower())]


def _absolute(path: str) -> str:
    if not os.path.isabs(os.path.expanduser(path)):
        raise ValueError("every user must mean the same folder, so give its whole path")
    return path


# Not pydantic-settings: importing that would be a tenth of a run's start-up.
class Settings(BaseModel):
    model_config = ConfigDict(validate_default=True, frozen=True)

    home: Folder = Path("~/.local/state/supervisor")
    lock_dir: Annotated[Folder, BeforeValidator(_absolute)] | None = None
    gpu_ignore: str = "Xorg,X,Xwayland,gnome-shell,gnome-remote-desktop-daemon,kwin*,plasmashell,mutter*,sway,Hyprland"
    landlock_abi: int | None = Field(default=None, ge=0)
    max_runs: int | None = Field(default=None, ge=1, le=10_000)
    dashboard: bool = True
    dashboard_port: int | None = Field(default=None, ge=0, le=65535)
    log: Level | None = None


def load_settings() -> Settings:
    given = {name.lower(): value for name, value in os.environ.items() if value}
    try:
        return Settings.model_validate(
            {name: given[key] for name in Settings.model_fields if (key := f"supervisor_{name}") in given}
        )
    except ValidationError as error:
        first = error.errors()[0]
        name = f"SUPERVISOR_{str(first['loc'][0]).upper()}"
        raise UsageError(
            f"{name}={first['input']}: {first['msg'].removeprefix('Value error, ')}. Correct it or unset it."
        ) from None


def config_folder() -> Path:
    return Path(os.path.expanduser("~/.config/supervisor"))
