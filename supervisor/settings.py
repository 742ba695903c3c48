"""`SUPERVISOR_*` variables: facts about this machine and user, as opposed to a run's policy."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from .errors import UsageError

Folder = Annotated[Path, AfterValidator(lambda path: Path(os.path.realpath(os.path.expanduser(path))))]
Level = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda text: text.lower())]


def _absolute(path: str) -> str:
    if not os.path.isabs(os.path.expanduser(path)):
        raise ValueError("every user must mean the same folder, so give its whole path")
    return path


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SUPERVISOR_", env_ignore_empty=True, validate_default=True, frozen=True
    )

    home: Folder = Path("~/.local/state/supervisor")
    lock_dir: Annotated[Folder, BeforeValidator(_absolute)] | None = None
    gpu_ignore: str = "Xorg,X,Xwayland,gnome-shell,gnome-remote-desktop-daemon,kwin*,plasmashell,mutter*,sway,Hyprland"
    landlock_abi: int | None = Field(default=None, ge=0)
    log: Level | None = None


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors()[0]
        name = f"SUPERVISOR_{str(first['loc'][0]).upper()}"
        raise UsageError(
            f"{name}={first['input']}: {first['msg'].removeprefix('Value error, ')}. Correct it or unset it."
        ) from None


def config_folder() -> Path:
    return Path(os.path.expanduser("~/.config/supervisor"))
