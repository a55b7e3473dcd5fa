"""A self-signed certificate."""

import subprocess


def certificate(folder, *names):
    """Writes tls.crt and tls.key, and gives the first. RSA, so that kube-apiserver can sign tokens.

    It is good for loopback and for `names`, each written as `IP:...` or `DNS:...`.
    """
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", "/CN=spanloom", "-addext", f"subjectAltName={','.join(('IP:127.0.0.1', *names))}"]
    command += ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "tls.crt"
