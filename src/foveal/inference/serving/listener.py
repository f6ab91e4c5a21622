"""Opens the server's port."""

import errno
import ipaddress
import logging
import socket

from foveal.errors import InputError

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r} is no known name or address. Try 127.0.0.1.") from None
    # Of a name such as localhost, every client tries the IPv4 address.
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(_why_not(error, host, port)) from None
    # asyncio does this only for sockets of its own. Without it, a body waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not ipaddress.ip_address(address[0]).is_loopback:
        log.warning("Anyone who can reach this machine can use the model: there is no password.")
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _why_not(error: OSError, host: str, port: int) -> str:
    if error.errno == errno.EADDRINUSE:
        return f"Port {port} is in use. Give another --port, or --port 0 for any free one."
    if error.errno == errno.EACCES:
        return f"This user may not open port {port}. Give another --port, such as 8000."
    if error.errno == errno.EADDRNOTAVAIL:
        return f"--host {host} is not an address of this machine. For all of them, give 0.0.0.0."
    return f"Could not listen on {host}, port {port}: {error.strerror}."
