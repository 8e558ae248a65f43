"""The included configs. `wigseg --help` lists them, so this module imports no torch or mmengine."""

from pathlib import Path

from wigseg.errors import WigsegError

# Inside the package when installed from a wheel, and beside it in a checkout.
_PACKAGE_DIR = Path(__file__).parent
CONFIG_DIR = (
    _PACKAGE_DIR / "configs" if (_PACKAGE_DIR / "configs").is_dir() else _PACKAGE_DIR.parent / "configs"
)


def list_included_configs() -> dict[str, Path]:
    """Return the paths by file stem, grouped by directory."""
    paths = [*sorted(CONFIG_DIR.glob("*.py")), *sorted(CONFIG_DIR.glob("[!_]*/*.py"))]
    return {path.stem: path for path in paths}


def find_included_config(name: str) -> Path:
    """Resolve `x` or `x.py`, optionally prefixed with `configs/`, the config's subdirectory, or both."""
    configs = list_included_configs()
    if path := configs.get(Path(name).name.removesuffix(".py")):
        subdirectory = path.parent.relative_to(CONFIG_DIR)
        if Path(name).parent in (Path(), Path("configs"), subdirectory, "configs" / subdirectory):
            return path
    raise WigsegError(f"{name}: no such config file. The included configs are {', '.join(configs)}")


def find_config(name: str) -> Path:
    return Path(name) if Path(name).is_file() else find_included_config(name)


def describe_configs() -> str:
    """Return a listing of each included config's name and first-line comment."""
    configs = list_included_configs()
    width, lines = max(map(len, configs)), ["included configs:"]
    for name, path in configs.items():
        first_line = path.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
        lines.append(f"  {name:{width}}  {first_line[1:].strip() if first_line.startswith('#') else ''}")
    return "\n".join(lines)
