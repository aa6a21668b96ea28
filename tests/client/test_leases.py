"""The client's renewal of sequence leases, and the server's expiry of the others."""

import time

from conftest import TRANSPORTS, get_transport_flags, raises_status, wait_until
from sample_data import TINY_LAYER

import attnd


def wait_for_first_expiry(server):
    wait_until(lambda: server.get_metrics()["attnd_expired_sequences_total"] > 0)


def test_referenced_sequence_is_renewed_and_detached_sequence_expires(start_server, tmp_path):
    # The test mostly waits for a lease to end, so it covers all the transports at the same time.
    servers = [
        start_server("--lease=2s", *get_transport_flags(transport, tmp_path / "socket"))
        for transport in TRANSPORTS
    ]
    models = [attnd.connect(server.address).create_model("m", [TINY_LAYER]) for server in servers]
    referenced_sequences = [model.open_sequence() for model in models]
    time.sleep(0.5)  # Without renewal, those sequences would now expire before the detached ones.
    detached_handles = [model.open_sequence().detach() for model in models]
    for server, model, handle in zip(servers, models, detached_handles, strict=True):
        wait_for_first_expiry(server)
        with raises_status("NOT_FOUND"):
            model.adopt(handle)
    for sequence in referenced_sequences:
        assert sequence.min_truncate == 0
