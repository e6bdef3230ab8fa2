"""Files, URLs and saved tensors. Nothing here connects to anything but its own loopback server."""

import asyncio
import base64
import io
import os
import socket
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from yarl import URL

from minivllm.config.multimodal import MultiModalConfig
from minivllm.engine.media.decode import decode
from minivllm.engine.media.embeds import read_embeds
from minivllm.engine.media.sources import check_address, check_url, fetch, read_local
from minivllm.protocol.errors import RequestError
from tests.engine.media.images.models import data_url, file_of, picture, saved_tensor

PLAIN = MultiModalConfig()
PHOTO = picture(0, 48, 32)
GREY = PHOTO.convert("L")


def difference(given, expected):
    image = decode(given, PLAIN)
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_turns_the_picture(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = PHOTO.transpose(Image.Transpose.ROTATE_90)
    assert difference(file_of(stored, kind, exif=exif), PHOTO) < 12


def test_each_mode_looks_as_it_does_in_a_viewer():
    palette, deep = PHOTO.quantize(64), np.asarray(GREY, np.uint16) * 257
    assert difference(file_of(palette), palette) == 0
    assert difference(file_of(GREY), GREY) == 0
    assert difference(file_of(Image.fromarray(deep)), GREY) == 0
    assert difference(file_of(Image.fromarray(deep.astype(">u2")), "TIFF"), GREY) == 0
    assert difference(file_of(PHOTO.convert("CMYK"), "JPEG", quality=99), PHOTO) < 2
    assert difference(file_of(PHOTO, "WEBP", lossless=True), PHOTO) == 0
    assert difference(file_of(palette, "GIF", save_all=True, append_images=[GREY]), palette) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L"])
def test_what_is_transparent_is_white(mode):
    options = {} if "A" in mode else {"transparency": 0}
    assert difference(file_of(Image.new(mode, (4, 4)), **options), Image.new("L", (4, 4), 255)) == 0


def test_arrays_and_tensors_are_pictures():
    array = np.array(PHOTO)
    for given in (PHOTO, array, array / 255, torch.from_numpy(array).permute(2, 0, 1)):
        assert difference(given, PHOTO) == 0


@pytest.mark.parametrize(
    ("given", "limits", "cause"),
    [
        (b"", {}, "not a file in"),
        (b"<svg/>", {}, "not a file in"),
        (file_of(PHOTO, "EPS"), {}, "not a file in"),
        (file_of(PHOTO)[:200], {}, "damaged"),
        (file_of(PHOTO, "JPEG")[:-150], {}, "damaged"),
        ({"a": 1}, {}, "no image"),
        (file_of(PHOTO), {"max_image_bytes": 99}, "--max-image-bytes"),
        (file_of(PHOTO)[:60], {"max_image_pixels": 99}, "--max-image-pixels"),  # by its header
    ],
    ids=range(8),
)
def test_bad_files(given, limits, cause):
    with pytest.raises(RequestError, match=cause):
        decode(given, MultiModalConfig(**limits))


def test_base64_in_its_common_spellings():
    data = bytes(range(256))
    head, text = data_url(data).split(",")
    wrapped, safe = base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode()
    for spelling in (text, text.rstrip("="), wrapped, safe, text.replace("+", "%2B")):
        assert read_local(f"{head},{spelling}", PLAIN) == data


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (inside := folder / "a b.png").write_bytes(b"in")
    (outside := tmp_path / "in.png").write_bytes(b"out")
    (folder / "link").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    config = MultiModalConfig(allowed_local_path=str(folder.resolve()))
    assert read_local(inside.as_uri(), config) == b"in"
    for name in ("../in.png", "%2e%2e/in.png", "link", "pipe", "none", "%00", ""):
        with pytest.raises(RequestError, match="not a readable file"):
            read_local(f"{folder.as_uri()}/{name}", config)
    with pytest.raises(RequestError, match="needs --allowed-local-media-path"):
        read_local(inside.as_uri(), PLAIN)
    with pytest.raises(RequestError, match="not a data:"):
        read_local(str(inside), config)


def get(url, *domains, **limits):
    config = MultiModalConfig(allowed_domains=domains, **limits)
    return asyncio.run(fetch(url, config, lambda size: None))


def test_only_allowed_hosts_are_asked(host):
    with pytest.raises(RequestError, match="not among --allowed-media-domains"):
        get(f"{host.url}/a")
    with pytest.raises(RequestError, match="not public"):
        get(f"{host.url}/a", "*")
    assert not host.paths
    assert get(f"{host.url}/redirect?/a", "127.0.0.1") == file_of(picture(0))


def test_redirects_and_names_are_checked_too(host, monkeypatch):
    def resolve(name, port, *_, **__):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    other = f"http://pictures.test:{host.server_port}/other"
    for domains, cause in [((), "not among"), (("*",), "not public"), (("*.test",), "not public")]:
        with pytest.raises(RequestError, match=cause):
            get(f"{host.url}/redirect?{other}", "127.0.0.1", *domains)
    assert "/other" not in host.paths
    assert get(other, "pictures.test") == file_of(picture(0))


def test_a_host_cannot_take_endless_time_or_memory(host):
    assert 9999 < len(get(f"{host.url}/endless", "127.0.0.1", max_image_bytes=9999)) < 2**22
    with pytest.raises(RequestError, match="--image-fetch-timeout"):
        get(f"{host.url}/slow", "127.0.0.1", fetch_timeout=0.2)
    for path, cause in [
        ("loop", "redirects more"),
        ("missing", "404"),
        ("redirect?file:/a", "http"),
    ]:
        with pytest.raises(RequestError, match=cause):
            get(f"{host.url}/{path}", "127.0.0.1")


def test_which_addresses_are_public():
    """Pure functions: no socket is opened."""
    anywhere = MultiModalConfig(allowed_domains=("*", "named.test"))
    private = ["10.1.2.3", "192.168.0.9", "100.64.0.9", "0.0.0.0", "::1", "fd00::9", "fec0::9"]
    private += ["::ffff:10.1.2.3", "64:ff9b::a01:203", "2002:a01:203::", "::10.1.2.3"]
    for address in private:
        check_address("named.test", address, anywhere)
        with pytest.raises(RequestError, match="not public"):
            check_url(URL.build(scheme="http", host=address), anywhere)
    for address in ("169.254.7.7", "fe80::9", "::ffff:169.254.7.7", "224.0.0.9"):
        with pytest.raises(RequestError, match="not public"):
            check_address("named.test", address, anywhere)
    check_address("other.test", "11.22.33.44", anywhere)


EMBEDS = SimpleNamespace(
    multimodal_config=MultiModalConfig(enable_prompt_embeds=True), hf_fields={"hidden_size": 8}
)


def test_saved_tensors_are_read_without_unpickling():
    rows = torch.randn(300, 8)
    forms = [rows.bfloat16(), rows.half(), rows.double(), rows[7:40:2], rows.T.contiguous().T]
    for tensor in [*forms, rows[None], torch.nn.Parameter(rows), rows.clone().requires_grad_()]:
        items = read_embeds(saved_tensor(tensor), EMBEDS)
        read = np.concatenate([item.arrays["embeds"].numpy() for item in items])
        assert torch.equal(torch.from_numpy(read), tensor.float().reshape(-1, 8))


def test_bad_tensors(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    rows, cut = torch.randn(4, 8), io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(base64.b64decode(saved_tensor(rows)))) as whole,
        zipfile.ZipFile(cut, "w") as short,
    ):
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: 16 if name.endswith("/0") else None])
    bad = [Runs(), {"a": rows}, rows.long(), rows.to_sparse(), rows[:0], rows.T, rows / 0, rows[0]]
    texts = [saved_tensor(each) for each in [*bad, rows[0].expand(10**9, 8)]]
    for text in [*texts, "", "AAAA", "é", base64.b64encode(cut.getvalue())]:
        with pytest.raises(RequestError, match="prompt_embeds must"):
            read_embeds(text, EMBEDS)
    assert not (tmp_path / "ran").exists()
