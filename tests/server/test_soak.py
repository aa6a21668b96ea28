"""A short run of benchmarks/load/soak.py, and injected faults that the soak test must detect."""

from pathlib import Path

import pytest
import soak
from lossy_proxy import LossyProxy

import attnd

pytestmark = pytest.mark.long


@pytest.fixture
def create_soak_test(start_server, stubs):
    def create(proxy_class=LossyProxy):
        server = start_server(*soak.SERVER_FLAGS, env=soak.SERVER_ENV)
        stub_directory = Path(stubs.messages.__file__).parent
        return soak.SoakTest(server, stub_directory, proxy_class(server.address, seed=1), seed=1)

    return create


def test_short_soak_passes(create_soak_test):
    soak_test = create_soak_test()
    soak_test.run_rounds(4, (*soak.REQUIRED_EVENTS, "CACHE_FULL"))
    assert max(soak_test.cache_occupancy_samples) > 0.5


class CorruptingProxy(LossyProxy):
    def filter_response(self, data):
        # Only step outputs are this long, and nearly all of their bytes are tensor data.
        corrupted = bytearray(data)
        if len(data) > 4000:
            corrupted[len(data) // 2] ^= 0x80
        return corrupted


def test_soak_detects_wrong_output(create_soak_test):
    with pytest.raises(soak.SoakError, match="wrong output"):
        create_soak_test(CorruptingProxy).run_clients(0, required_events=["nonexistent-event"])


def test_soak_detects_each_kind_of_leak(create_soak_test):
    soak_test = create_soak_test()
    baseline = soak_test.wait_until_idle([])
    client = attnd.connect(soak_test.server.address)
    sequence = client.get_model("mixed").open_sequence()
    sequence.reserve(1)
    for index in range(200):
        client.create_model(f"leak-{index}", [attnd.Layer(1, 1, 1)] * 512)
    extra_clients = [attnd.connect(soak_test.server.address) for _ in range(8)]
    assert all(extra_client.shares_memory for extra_client in extra_clients)
    with pytest.raises(soak.SoakError) as caught:
        soak_test.wait_until_idle([baseline], timeout=0)
    leaks = str(caught.value).removeprefix("leaked ").split(", ")
    assert [leak.split(maxsplit=1)[1] for leak in leaks] == [
        *("sequences", "pages", "bytes of cache", "descriptors"),
        *("call threads", "threads", "bytes of memory"),
    ]
