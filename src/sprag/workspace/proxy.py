"""The proxy through which a command reaches the hosts that it may. Each command has a port of its own on it.

It tunnels HTTPS without looking inside, and takes one plain HTTP request for each connection.
"""

import asyncio
import base64
import re
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import SplitResult, unquote, urlsplit

from sprag.util.text import some
from sprag.workspace.hosts import address_in, is_link_local, is_listed, is_loopback, is_private, split_host
from sprag.workspace.sandbox.linux import Namespaces

if TYPE_CHECKING:
    import h11

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
# Asks a person about a host. None means that nobody has answered.
Asker = Callable[[str], Awaitable[bool | None]]

_CHUNK, _CONNECT_WITHIN = 1 << 18, 30
_OWN_LOOPBACK = "localhost,127.0.0.1,::1,0.0.0.0"
_FOR_ONE_HOP = (b"connection", b"proxy-connection", b"proxy-authorization", b"keep-alive", b"host")
BROWSER = "The sandbox kept the browser from {hosts}. If the page needs one, curl it, and the user will be asked."
LEADS_INSIDE = "{host} leads to the private address {address}, which the user must add to [sandbox] hosts."


class _Refused(Exception):
    pass


@dataclass
class Proxy:
    """`allowed` gives patterns of hosts. The `unasked` were refused for want of a permit; `notes` tells of the rest."""

    namespaces: Namespaces
    allowed: Callable[[], Collection[str]]
    command: str
    barred: Collection[str] = ()
    ask: Asker | None = None
    unasked: dict[str, None] = field(default_factory=dict)
    _reasons: dict[str, None] = field(default_factory=dict)
    _by_a_browser: dict[str, None] = field(default_factory=dict)
    has_connected: bool = False
    _answers: dict[str, bool | None] = field(default_factory=dict)
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    _asking_since: float | None = None
    _waited = 0.0
    _is_over = False

    @property
    def waited(self) -> float:
        """The seconds that the command has spent waiting for a person."""
        return self._waited + (time.monotonic() - self._asking_since if self._asking_since else 0)

    @property
    def notes(self) -> list[str]:
        return [*self._reasons, *([BROWSER.format(hosts=some(list(self._by_a_browser)))] if self._by_a_browser else [])]

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[dict[str, str]]:
        """Serve the command that runs in the block, and give the variables that point it here."""
        own = [split_host(pattern) for pattern in self.allowed() if is_loopback(split_host(pattern)[0])]
        async with AsyncExitStack() as held:
            (listener := self.namespaces.new_socket()).bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            await held.enter_async_context(accepting(listener, self._take))
            for name, own_port in own:
                # One of the user's own services, such as a database, is at its usual port.
                with suppress(OSError), ExitStack() as unless_bound:
                    inner = unless_bound.enter_context(self.namespaces.new_socket())
                    if own_port:
                        inner.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                        inner.bind(("127.0.0.1", own_port))
                        opening = partial(asyncio.open_connection, name, own_port)
                        await held.enter_async_context(accepting(inner, partial(forward, opening)))
                        unless_bound.pop_all()
            yield _variables(port, "" if any(only_port is None for _, only_port in own) else _OWN_LOOPBACK)
            self._is_over = True
            async with self._turn:
                pass  # A question that is on the screen is still answered.

    async def _take(self, client: Streams) -> None:
        import h11

        incoming, writer = h11.Connection(h11.SERVER), client[1]
        try:
            request = await _next_event(incoming, client[0])
            if not isinstance(request, h11.Request):
                return
            target, is_tunnel = request.target.decode(), request.method == b"CONNECT"
            url = urlsplit(f"//{target}" if is_tunnel else target)
            host, port = split_host(url.netloc.rpartition("@")[2])
            if url.scheme not in ("", "http") or "*" in host:
                raise ValueError(f"{target[:100]} can't be fetched like that")
            is_a_browser = re.search(rb"(Chrome|Firefox|Safari)/", dict(request.headers).get(b"user-agent", b""))
            in_passing = bool(is_a_browser) and host not in self.command.lower()
            server, upstream = await self._open(host, port or (443 if is_tunnel else 80), in_passing=in_passing)
        except _Refused as refusal:
            writer.write(_answer(b"403 Forbidden", f"Sprag's sandbox refused this. {refusal}"))
        except (OSError, ValueError, h11.ProtocolError) as error:
            writer.write(_answer(b"502 Bad Gateway", f"Sprag's proxy could not connect: {error!r}"))
        else:
            self.has_connected = True
            with closing(server[1]), suppress(h11.ProtocolError):
                if is_tunnel and upstream is None:
                    writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                    server[1].write(incoming.trailing_data[0])
                    await splice(client, server)
                else:
                    await _relay(
                        request, f"[{host}]" if ":" in host else host, port, incoming, client, server, upstream
                    )

    async def _open(self, host: str, port: int, *, in_passing: bool) -> tuple[Streams, SplitResult | None]:
        """A connection to the host, or else to the user's own HTTP proxy, with that one's address."""
        if is_loopback(host):
            with suppress(OSError):
                return await connect_inside(self.namespaces, port), None
        await self._permit(host, port, in_passing=in_passing)
        upstream = None if is_loopback(host) else _users_proxy(host, port)
        async with asyncio.timeout(_CONNECT_WITHIN):
            addresses = await self._addresses(host, port, may_be_unknown=upstream is not None)
            if upstream and upstream.scheme.startswith("socks"):
                return await _through_socks(upstream, host, port), None
            if upstream:
                is_tls = upstream.scheme == "https"
                place = upstream.hostname, upstream.port or (443 if is_tls else 80)
                return await asyncio.open_connection(*place, ssl=is_tls), upstream
            for address in addresses[:-1]:
                with suppress(OSError):
                    return await asyncio.wait_for(asyncio.open_connection(address, port), 5), None
            return await asyncio.open_connection(addresses[-1], port), None

    async def _permit(self, host: str, port: int, *, in_passing: bool) -> None:
        # The user's own network is asked for one service at a time.
        name = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}") if is_private(host) else host
        if is_listed(host, port, self.barred):
            self._refuse(f"The user's settings forbid {host}.")
        if is_listed(host, port, self.allowed()) or self._answers.get(name):
            return
        if is_link_local(host):
            self._refuse(f"{host} is a link-local address, which the user must add to [sandbox] hosts.")
        if in_passing:  # Every browser calls its maker, and nobody wants to be asked about that.
            self._by_a_browser[name] = None
            raise _Refused(f"The user has not allowed {name}.")
        async with self._turn:
            if self.ask and name not in self._answers and not self._is_over:
                self._asking_since = time.monotonic()
                self._answers[name] = await self.ask(name)
                self._waited, self._asking_since = self.waited, None
        if not self._answers.get(name):
            self.unasked[name] = None
            raise _Refused(f"The user has not allowed {name}.")

    async def _addresses(self, host: str, port: int, *, may_be_unknown: bool) -> list[str]:
        """The host's addresses that may be dialled. It is looked up once, so its owner can't change them meanwhile."""
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except OSError:
            if may_be_unknown:
                return []
            raise
        addresses = list(dict.fromkeys(str(address_in(str(entry[4][0]))) for entry in found))
        named = [*self.allowed(), *(name for name, answer in self._answers.items() if answer)]
        usable = [it for it in addresses if not is_private(it) or is_listed(it, port, named)]
        if not usable or (may_be_unknown and usable != addresses):
            self._refuse(LEADS_INSIDE.format(host=host, address=next(it for it in addresses if it not in usable)))
        return usable

    def _refuse(self, reason: str) -> NoReturn:
        self._reasons[f"The sandbox refused a connection. {reason}"] = None
        raise _Refused(reason)


def _variables(port: int, direct: str) -> dict[str, str]:
    url = f"http://127.0.0.1:{port}"
    variables = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": direct}
    variables |= {name.upper(): value for name, value in variables.items()}
    return variables | {"NODE_USE_ENV_PROXY": "1", "YARN_HTTP_PROXY": url, "YARN_HTTPS_PROXY": url}


def _users_proxy(host: str, port: int) -> SplitResult | None:
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    schemes = ("http", "all", "https") if port == 80 else ("https", "all", "http")
    url = next((proxies[scheme] for scheme in schemes if scheme in proxies), None)
    if url is None or proxy_bypass(f"{host}:{port}"):
        return None
    return urlsplit(url if "://" in url else f"http://{url}")


async def _through_socks(proxy: SplitResult, host: str, port: int) -> Streams:
    from python_socks import ProxyError
    from python_socks.async_.asyncio import Proxy as Socks

    url = proxy._replace(scheme="socks4" if "4" in proxy.scheme else "socks5").geturl()
    try:
        return await asyncio.open_connection(sock=await Socks.from_url(url, rdns=True).connect(host, port))
    except ProxyError as error:
        raise OSError(str(error)) from None


async def _relay(
    request: "h11.Request",
    host: str,
    port: int | None,
    incoming: "h11.Connection",
    client: Streams,
    server: Streams,
    upstream: SplitResult | None,
) -> None:
    """Send one request on, for the host that was judged, and pass back whatever comes."""
    import h11

    place, url = f"{host}:{port}" if port else host, urlsplit(request.target.decode())
    headers = [
        (b"Host", place.encode()),
        *(it for it in request.headers.raw_items() if it[0].lower() not in _FOR_ONE_HOP),
    ]
    if upstream and upstream.username:
        login = f"{unquote(upstream.username)}:{unquote(upstream.password or '')}"
        headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode())))
    outgoing = h11.Connection(h11.CLIENT)
    if request.method == b"CONNECT":
        server[1].write(outgoing.send(h11.Request(method="CONNECT", target=place, headers=headers)))
        client[1].write(answer := await server[0].readuntil(b"\r\n\r\n"))
        if re.match(rb"\S+ 2", answer):
            server[1].write(incoming.trailing_data[0])
            await splice(client, server)
        return

    async def send() -> None:
        while isinstance(event := await _next_event(incoming, client[0]), h11.Data | h11.EndOfMessage):
            server[1].write(outgoing.send(event) or b"")
            await server[1].drain()
            if isinstance(event, h11.EndOfMessage):
                return

    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    target = f"http://{place}{path}" if upstream else path
    server[1].write(
        outgoing.send(h11.Request(method=request.method, target=target, headers=[*headers, (b"Connection", b"close")]))
    )
    await asyncio.gather(send(), _pump(server[0], client[1]))


async def _next_event(connection: "h11.Connection", reader: asyncio.StreamReader) -> Any:
    import h11

    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await reader.read(_CHUNK))
    return event


def _answer(status: bytes, text: str) -> bytes:
    body = f"{text}\n".encode(errors="replace")
    return b"HTTP/1.1 %b\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%b" % (status, len(body), body)


@asynccontextmanager
async def accepting(listener: socket.socket, take: Callable[[Streams], Awaitable[None]]) -> AsyncIterator[None]:
    """Give each connection to `take`. Those that are open when the block ends are cut."""
    tasks: set[asyncio.Task[None]] = set()

    async def carry(client: Streams) -> None:
        with closing(client[1]), suppress(OSError, EOFError):
            await take(client)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.add(task := asyncio.create_task(carry((reader, writer))))
        task.add_done_callback(tasks.discard)

    server = await asyncio.start_server(accept, sock=listener, backlog=1024)
    try:
        yield
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def connect_inside(namespaces: Namespaces, port: int) -> Streams:
    """Connect to a port of the sandbox's loopback. Many dev servers listen on IPv6 alone."""
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with suppress(OSError), ExitStack() as unless_connected:
            inner = unless_connected.enter_context(namespaces.new_socket(family))
            await asyncio.get_running_loop().sock_connect(inner, (address, port))
            unless_connected.pop_all()
            return await asyncio.open_connection(sock=inner)
    raise ConnectionRefusedError(f"nothing in the sandbox listens on port {port}")


async def forward(opening: Callable[[], Awaitable[Streams]], client: Streams) -> None:
    server = await opening()
    with closing(server[1]):
        await splice(client, server)


async def splice(one: Streams, other: Streams) -> None:
    await asyncio.gather(_pump(one[0], other[1]), _pump(other[0], one[1]))


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    try:
        while chunk := await source.read(_CHUNK):
            sink.write(chunk)
            await sink.drain()
        if sink.can_write_eof():
            sink.write_eof()
        else:
            sink.close()
    except OSError:
        sink.close()
