from inferenceflow.stack import ports


def test_a_port_is_given_once_even_before_a_server_binds_it(monkeypatch):
    candidates = [port for port in range(19_000, 19_100) if ports.is_free(port)][:20]
    monkeypatch.setattr(ports, "_CANDIDATES", candidates)

    assert len({ports.free_port() for _ in range(15)}) == 15
