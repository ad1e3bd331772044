"""`sandbox-exec` on macOS, denying by default."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sprag.util.paths import inside
from sprag.workspace.boundary import Launch, Policy, Tier

_BASE = """(version 1)
(deny default)
(allow process-exec process-fork sysctl-read file-read-metadata ipc-posix-sem ipc-posix-shm pseudo-tty)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo" "com.apple.system.notification_center"
  "com.apple.bsd.dirhelper" "com.apple.cfprefsd.daemon" "com.apple.cfprefsd.agent" "com.apple.PowerManagement.control"))
(allow sysctl-write (sysctl-name "kern.grade_cputype"))
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow user-preference-read)
(allow system-socket (socket-domain AF_UNIX))
(allow file-read* file-write* (regex #"^/private/var/folders/[^/]+/[^/]+/T/xcrun_db[^/]*$"))
(allow file-read* (literal "/") (subpath "/dev"))
(allow file-write* file-ioctl (literal "/dev/null" "/dev/tty" "/dev/ptmx") (subpath "/dev/fd") (regex #"^/dev/ttys"))"""
_NETWORK = """(allow system-socket)
(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SystemConfiguration.configd"
  "com.apple.SecurityServer" "com.apple.networkd" "com.apple.ocspd"
  "com.apple.SystemConfiguration.DNSConfiguration"))"""
_PINNED = "deny file-write-unlink"


class Seatbelt(Tier):
    name = "sandbox-exec"
    # Loopback is shared with the user's own services, so it stays closed with the rest of the network.
    has_loopback = False

    @contextmanager
    def wrap(self, argv: Sequence[str], policy: Policy) -> Iterator[Launch]:
        # The last rule that matches wins, and Sprag's own folders for this run lie inside a hidden one.
        within_hidden = [path for path in policy.readable if inside(path.parent, policy.hidden)]
        rules = [
            ("allow file-read* file-map-executable", policy.readable),
            ("deny file-read*", policy.hidden),
            ("allow file-read*", within_hidden),
            ("allow file-read* file-write* file-map-executable network-bind network-outbound", policy.writable),
            ("deny file-read-data", [path for path in policy.hidden if inside(path, policy.writable)]),
            ("deny file-write*", [path for path in policy.protected if path.exists()]),
        ]
        # With a folder above it renamed, a hidden or protected file would no longer match its rule.
        above = {folder for path in (*policy.hidden, *policy.protected) if path.exists() for folder in path.parents}
        rules.append((_PINNED, sorted(folder for folder in above if inside(folder, policy.writable))))
        profile, parameters = [_BASE, *([_NETWORK] if policy.network else [])], list[str]()
        for rule, paths in rules:
            for path in paths:
                # Paths travel as parameters, so that no character in one can change the profile.
                scope = "literal" if rule == _PINNED else "subpath"
                profile.append(f'({rule} ({scope} (param "P{len(parameters)}")))')
                parameters.append(f"-DP{len(parameters)}={Path(path).resolve()}")
        yield Launch(["/usr/bin/sandbox-exec", "-p", "\n".join(profile), *parameters, *argv])
