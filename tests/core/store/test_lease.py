import pytest

from swag_dist import SwagError
from swag_dist.core.store.documents import read_json
from swag_dist.core.store.lease import check_held, lease
from swag_dist.core.store.location import Location


def test_a_lease_that_is_read_short_is_still_held_but_another_s_is_not(tmp_path, monkeypatch):
    folder, real = Location.of(tmp_path), Location.read_bytes
    with lease(folder) as token:
        with monkeypatch.context() as patch:
            patch.setattr(Location, "read_bytes", lambda file: real(file)[:-5])
            check_held(folder, token)
        with pytest.raises(SwagError, match="taken it over"):
            check_held(folder, "another token")


def test_a_short_read_from_an_object_store_is_repeated(monkeypatch):
    reads = iter([b'{"token": "a', b'{"token": "abc"}'])
    monkeypatch.setattr(Location, "size", lambda file: 16)
    monkeypatch.setattr(Location, "read_bytes", lambda file: next(reads))
    assert read_json(Location.of("s3://bucket/lease.json")) == {"token": "abc"}
