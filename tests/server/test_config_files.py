"""Flag, token, model and PEM files: editors' encodings are accepted, and errors name the cause."""

import json

import pytest
from certificates import create_certificate
from conftest import DEFAULT_FLAGS, assert_program_failed, run_program

import attnd

TOKEN = "ada-secret-0123456789"
# Each function changes a file's text as some editor would when saving it.
TEXT_FORMATS = {
    "byte_order_mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank_lines": lambda text: f"\n{text}\n \n",
    "no_final_newline": lambda text: text.rstrip(),
}


def make_model_json(kv_type="DATA_TYPE_BF16", **layer_fields):
    layer = {"q_heads": 4, "kv_heads": 2, "qk_dim": 64, "scale": 0.077151675, **layer_fields}
    return json.dumps({"name": "m", "kv_type": kv_type, "layers": [layer]}, indent=2) + "\n"


@pytest.fixture(scope="module")
def chain_directory(tmp_path_factory):
    """A directory with a certificate chain for 127.0.0.1: root, intermediate and leaf."""
    directory = tmp_path_factory.mktemp("chain")
    create_certificate(directory, "root")
    create_certificate(directory, "intermediate", issuer="root")
    create_certificate(directory, "leaf", issuer="intermediate")
    return directory


@pytest.mark.parametrize("text_format", TEXT_FORMATS)
def test_every_kind_of_file_loads_in_every_text_format(
    start_server, chain_directory, tmp_path, text_format
):
    def write_file(name, *texts):
        """Formats each text as a separate file, then concatenates them as `cat` would."""
        separator = "\n" if text_format == "no_final_newline" else ""
        content = separator.join(map(TEXT_FORMATS[text_format], texts))
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    def read_pem(name):
        return (chain_directory / name).read_text()

    chain = write_file("chain", read_pem("leaf.crt"), read_pem("intermediate.crt"))
    key = write_file("key", read_pem("leaf.key"))
    tokens = write_file("tokens", f"# Bob.\nbob bob{TOKEN}\n", f"ada {TOKEN} 64 KiB\n")
    model = write_file("model", make_model_json())
    inner_flags = write_file("inner", f"# Sizes.\n--page_tokens=32\n--models={model}\n")
    outer_flags = write_file("outer", f"# Security.\n--tokens={tokens}\n--flagfile={inner_flags}\n")
    tls_flags = write_file("tls", f"--tls_cert={chain}\n--tls_key={key}\n")
    server = start_server(f"--flagfile={outer_flags},{tls_flags}")

    ca, token_file = write_file("root", read_pem("root.crt")), write_file("token", TOKEN)
    result = server.run_attnctl(f"--tls_ca={ca}", f"--token_file={token_file}", "info")
    assert "pages of 32 tokens" in result.stdout, result.stderr
    # A token takes 512 bytes, and the quota is 64 KiB.
    assert '"m": 1 layers in bf16, 0 sequences, room for 128 tokens' in result.stdout


def test_model_file_accepts_every_spelling_of_data_type(server, tmp_path):
    def create_model(*arguments, **layer_fields):
        (tmp_path / "m.json").write_text(make_model_json(*arguments, **layer_fields))
        return server.run_attnctl("create", tmp_path / "m.json")

    # Creating an existing model succeeds only if the two definitions are equal.
    assert create_model(k_type="DATA_TYPE_INT8", v_type="DATA_TYPE_F16").returncode == 0
    for spelling in ("BF16", "bf16", "bfloat16", "BFloat16", "data_type_bf16", 3):
        result = create_model(spelling, k_type="int8", vType="float16")
        assert result.returncode == 0, result.stderr
    for spelling in ("fp16", "FP16", "half"):
        assert create_model(k_type="int8", v_type=spelling).returncode == 0
    assert "different kv_type" in create_model("f16", k_type="int8").stderr
    (layer,) = attnd.connect(server.address).get_model("m").layers
    assert (layer.k_type, layer.v_type) == ("int8", "f16")
    assert layer.scale == pytest.approx(0.077151675, rel=2**-24)


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("models", make_model_json("double"), 'kv_type is "double"; expected f32, f16 or bf16'),
        ("models", make_model_json(v_type="q4"), 'layers[0].v_type is "q4"'),
        ("models", make_model_json(None), "kv_type is missing"),
        ("models", make_model_json().replace('"scale"', '"q_heads": 8, "scale"'), "q_heads"),
        ("models", make_model_json().replace('"m",', '"m"'), 'Near: { "name": "m" "kv_type"'),
        ("models", make_model_json().replace('"m"', '"é"').encode("latin-1"), "UTF-8"),
        ("models", make_model_json(qHeads=8), "layers[0].q_heads is given in two spellings"),
        ("models", "[]", "not an attnd.v1.Model"),
        ("tokens", f'ada "{TOKEN}"\n', "line 1: expected the token without quotes"),
        ("tokens", f"\r\nada\u00a0{TOKEN}\r\n", "line 2: a character is not printable ASCII"),
        ("tokens", f"ada,{TOKEN}\n", "separated by spaces"),
        ("tokens", f"ada {TOKEN} 1 2\n", "expected a quota"),
        ("flagfile", "--page_tokens=32\n".encode("utf-16"), "UTF-16"),
        ("flagfile", "--flagfile=saved\n", "in a loop"),
    ],
    ids=range(14),
)
def test_invalid_file_fails_startup_with_file_name_and_cause(tmp_path, flag, content, message):
    (tmp_path / "saved").write_bytes(content if isinstance(content, bytes) else content.encode())
    result = run_program("attnd", *DEFAULT_FLAGS, f"--{flag}=saved", cwd=tmp_path, timeout=30)
    assert_program_failed(result, message)
    assert 'file "saved": ' in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "length is 0"), (f"ada {TOKEN}\n", "contains a space")],
    ids=["empty", "server_format"],
)
def test_attnctl_rejects_token_file_that_is_not_one_token(
    reused_server, tmp_path, content, message
):
    (tmp_path / "saved").write_text(content)
    result = reused_server.run_attnctl(f"--token_file={tmp_path}/saved", "info")
    assert_program_failed(result, message)
    assert 'saved": ' in result.stderr
