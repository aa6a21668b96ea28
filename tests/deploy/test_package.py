"""The Debian package, unpacked and used outside the checkout."""

import os
import shutil
from pathlib import Path

import pytest
from conftest import BIN, ROOT, Server, run_checked

import attnd

FRONTEND_CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.25)
project(frontend CXX)
find_package(attnd 0.1 REQUIRED)
add_executable(frontend decode.cc)
target_link_libraries(frontend PRIVATE attnd::client)
"""


@pytest.mark.skipif(shutil.which("dpkg-shlibdeps") is None, reason="this is not Debian or Ubuntu")
def test_packaged_server_serves_program_built_against_packaged_client(tmp_path):
    run_checked(
        "cpack", "-D", "CPACK_DEBIAN_COMPRESSION_TYPE=zstd", "-B", tmp_path, cwd=ROOT / "build"
    )
    (package,) = tmp_path.glob("attnd_*.deb")
    assert "libgrpc++" in run_checked("dpkg-deb", "--field", package, "Depends")
    package_root = tmp_path / "root"
    run_checked("dpkg-deb", "--extract", package, package_root)
    unit = (package_root / "usr/lib/systemd/system/attnd.service").read_text()
    assert "/etc/attnd/attnd.flags" in unit
    assert os.access(package_root / "usr/lib/systemd/system-generators/attnd-generator", os.X_OK)
    for path in (package_root / "usr/lib/cmake").rglob("*.cmake"):
        assert str(ROOT) not in path.read_text()

    shutil.copy(ROOT / "examples" / "decode.cc", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(FRONTEND_CMAKE_LISTS)
    # The system's own compiler may be older than the one that built the library.
    options = [f"-DCMAKE_PREFIX_PATH={package_root}/usr", "-DCMAKE_CXX_COMPILER=/usr/bin/g++"]
    run_checked("cmake", "-G", "Ninja", "-B", "out", *options, cwd=tmp_path)
    run_checked("cmake", "--build", "out", cwd=tmp_path)

    preset = package_root / "usr/share/attnd/models/qwen2.5-7b.json"
    program = [package_root / "usr/bin/attnd", f"--flagfile={package_root}/etc/attnd/attnd.flags"]
    server = Server(tmp_path, f"--models={preset}", program=program)
    try:
        assert len(attnd.connect(server.address).get_model("qwen2.5-7b").layers) == 28
        output = run_checked(tmp_path / "out" / "frontend", server.address)
        mappings = Path(f"/proc/{server.process.pid}/maps").read_text()
        assert f"{package_root}/usr/lib/attnd/libstdc++" in mappings
        assert output == run_checked(BIN / "attnd_example", server.address) != ""
    finally:
        server.stop()
