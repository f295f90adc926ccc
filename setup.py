"""Packaging. `components/` and `launch/` install inside the `tfdpsc` package."""

from setuptools import find_packages, setup

TOP_LEVEL = ("components", "launch")
inside = find_packages(include=[f"{name}*" for name in TOP_LEVEL])

setup(
    packages=sorted({*find_packages(include=["tfdpsc*"]), *(f"tfdpsc.{name}" for name in inside)}),
    package_dir={f"tfdpsc.{name}": name for name in TOP_LEVEL},
    package_data={"tfdpsc": ["py.typed", "**/*.html"]},
)
