"""The location of the bundled sample gallery."""

from pathlib import Path

from nearkin.paths import is_directory


def get_sample_directory() -> Path:
    """Return the sample's directory: inside the package in a wheel, and in `index_data/` in a clone."""
    package_directory = Path(__file__).parent
    if is_directory(package_directory / "sample"):
        return package_directory / "sample"
    return package_directory.parents[1] / "index_data" / "sample"
