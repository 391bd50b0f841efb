"""Installation through an sdist, a git URL and a wheel, into a new virtual environment."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
UV = (sys.executable, "-m", "uv")
KIT_OMITTED_PACKAGES = re.search(
    r'omitted_packages="(.*)"', (ROOT / "provisioning/build-kit").read_text()
)[1].split()


def run_command(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment | variables,
        capture_output=True,
        text=True,
    )


def check_output(*command, cwd, **variables):
    result = run_command(*command, cwd=cwd, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_files(*arguments):
    names = check_output("git", "ls-files", *arguments, cwd=ROOT).splitlines()
    return [name for name in names if (ROOT / name).exists()]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's sdist, so that one build tests all three formats."""
    tree = tmp_path_factory.mktemp("tree")
    for name in list_files("--cached", "--others", "--exclude-standard"):
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tree / name)
    # The sdist excludes generated C, so reusing it only saves a redundant Cython run.
    for path in ROOT.glob("cext/*.c"):
        shutil.copy(path, tree / "cext")
    check_output(sys.executable, "-m", "build", "--no-isolation", "--sdist", cwd=tree)
    shutil.unpack_archive(next(tree.glob("dist/*.tar.gz")), tree / "sdist")
    (directory,) = (tree / "sdist").iterdir()
    check_output("git", "init", cwd=directory)
    check_output("git", "add", ".", cwd=directory)
    identity = ["-c", "user.name=test", "-c", "user.email="]
    check_output("git", *identity, "commit", "-m", "Add the sdist", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def bin_directory(repository, tmp_path_factory):
    """The scripts of an installation that has only the packages of the appliance kit."""
    directory = tmp_path_factory.mktemp("install")
    python = directory / "env/bin/python"
    # The last -O option takes effect. Optimization would take most of the build time.
    compiler = directory / "cc"
    compiler.write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    compiler.chmod(0o755)
    check_output(*UV, "venv", "--python", sys.executable, "env", cwd=directory)
    install = [
        *UV,
        "pip",
        "install",
        "--python",
        python,
        "--constraints",
        ROOT / "requirements.txt",
    ]
    requirement = f"pdwatch[modbus,relays] @ git+file://{repository}"
    check_output(*install, requirement, cwd=directory, CC=str(compiler))
    check_output(python, "-c", "import h5py, scipy", cwd=directory)
    check_output(*UV, "pip", "uninstall", "--python", python, *KIT_OMITTED_PACKAGES, cwd=directory)
    return python.parent


@pytest.mark.parametrize("module", ["tensorflow", "scipy", "h5py"])
def test_kit_omits_large_package(bin_directory, tmp_path, module):
    result = run_command(bin_directory / "python", "-c", f"import {module}", cwd=tmp_path)
    assert f"No module named '{module}'" in result.stderr


def test_installer_python_checks_pass(bin_directory, tmp_path):
    script = (ROOT / "provisioning/install").read_text()
    statements = re.findall(r"-I -c\s+(?:\\\s+)?'(.*)'", script)
    assert len(statements) == 2
    for statement in statements:
        check_output(bin_directory / "python", "-I", "-c", statement, cwd=tmp_path)


def test_installed_edge_analyzes_array(bin_directory, tmp_path):
    samples = np.random.default_rng(0).normal(0, 1, 100_000)
    samples[500::1000] = 40
    np.save(tmp_path / "a.npy", samples)
    options = ["--sample-rate", 1e6, "--supply", 50, "--json", "--plot", "a.png"]
    output = check_output(bin_directory / "edge", "analyze", "a.npy", *options, cwd=tmp_path)
    assert json.loads(output)["pulses"]["count"] == 100


def test_installed_edge_names_missing_package_for_matlab_file(bin_directory, tmp_path):
    (tmp_path / "a.mat").write_bytes(b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM")
    result = run_command(bin_directory / "edge", "analyze", "a.mat", cwd=tmp_path)
    assert result.returncode == 2
    assert "scipy" in result.stderr.lower()


def test_installed_edge_scores_and_reports_simulated_motor(bin_directory, tmp_path):
    command = [bin_directory / "edge", "run", "--simulate", "--window", "0.5", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as appliance:
        line = appliance.stdout.readline()
        appliance.terminate()
    assert json.loads(line)["aging"]["score"] is not None
    check_output(bin_directory / "edge", "report", cwd=tmp_path)


@pytest.mark.parametrize("command", ["train", "fleet"])
def test_installed_host_names_missing_extra(bin_directory, tmp_path, command):
    result = run_command(bin_directory / "host", command, cwd=tmp_path)
    assert result.returncode == 2
    assert "[host]" in result.stderr


def test_install_contains_every_tracked_file(bin_directory):
    (site_packages,) = bin_directory.parent.glob("lib/*/site-packages")
    assert [
        name for name in list_files("edge", "host") if not (site_packages / name).exists()
    ] == []
