"""Reads the `SUPERVISOR_*` variables: settings of this machine and user, as opposed to a run's policy."""

import os
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .errors import UsageError

PREFIX = "SUPERVISOR_"
DESKTOP_PROGRAMS = (
    "Xorg,X,Xwayland,gnome-*,kwin*,plasmashell,mutter*,sway,Hyprland,cosmic-*,xdg-desktop-portal*,"
    "snapd-desktop-integration,nautilus,ptyxis,firefox,firefox-bin,chrome,chromium,nxnode.bin,rustdesk,sunshine"
)
Folder = Annotated[Path, AfterValidator(lambda path: Path(os.path.realpath(os.path.expanduser(path))))]
Level = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda text: text.lower())]


def _require_absolute(path: str) -> str:
    if not os.path.isabs(os.path.expanduser(path)):
        raise ValueError("every user must mean the same folder, so give its whole path")
    return path


class Settings(BaseModel):
    """Every setting. The field `home` is read from the variable SUPERVISOR_HOME, and so on."""

    model_config = ConfigDict(validate_default=True, frozen=True)

    home: Folder = Path("~/.local/state/supervisor")
    lock_dir: Annotated[Folder, BeforeValidator(_require_absolute)] | None = None
    gpu_ignore: str = DESKTOP_PROGRAMS
    landlock_abi: int | None = Field(default=None, ge=0)
    max_runs: int | None = Field(default=None, ge=1, le=10_000)
    dashboard: bool = True
    dashboard_port: int | None = Field(default=None, ge=0, le=65535)
    log: Level | None = None


@cache
def _settings_from_environment() -> type[Settings]:
    """Return the subclass of `Settings` that reads the variables. It is made late, to save a 30 ms import."""
    from pydantic_settings import BaseSettings, SettingsConfigDict

    class EnvironmentSettings(Settings, BaseSettings):
        model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True)

    return EnvironmentSettings


def load_settings() -> Settings:
    """Read the settings from the environment. An empty variable counts as unset."""
    if not any(name.upper().startswith(PREFIX) for name in os.environ):
        return Settings()
    try:
        return _settings_from_environment()()
    except ValidationError as error:
        first = error.errors()[0]
        name = PREFIX + str(first["loc"][0]).upper()
        raise UsageError(
            f"{name}={first['input']}: {first['msg'].removeprefix('Value error, ')}. Correct it or unset it."
        ) from None


def config_folder() -> Path:
    return Path(os.path.expanduser("~/.config/supervisor"))
