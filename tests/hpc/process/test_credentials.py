import pytest

from hpc.process import credentials


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("to https://me:p@ss/word@host/api failed", "to https://***@host/api failed"),
        ("PUT 'https://s3/a?X-Amz-Signature=abc&b=c' failed", "PUT 'https://s3/a?***' failed"),
        ("Invalid header value 'Bearer t0ken\\n'", "Invalid header value 'Bearer ***\\n'"),
        ("nonnumeric port: 'hunter2@host'", "nonnumeric port: '***@host'"),
        ("is it false? http://host:80/a\nmore", "is it false? http://host:80/a"),
        ("", "OSError"),
    ],
)
def test_an_error_is_shown_without_its_secrets(monkeypatch, said, shown):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "t0ken\n")
    monkeypatch.setenv("SIMCLR_HPC_MIRROR", "http://me:hunter2@host")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert credentials.cause_of(OSError(said)) == shown
