"""One process needs nothing that only Linux has. No Mac is used: those things are taken away."""

import json

import pytest

import stampflow as sf
from support import for_label, make_table, run_python, write

#: Python on macOS lacks these names, and macOS has no /proc, /sys or /dev/shm.
LIKE_MACOS = r"""
import errno, fcntl, mmap, os, re, resource, select, signal, socket, sys, time

for module, pattern in {
    os: r"sched_[gs]et(affinity|param|scheduler)|posix_f.*|POSIX_FADV_.*|memfd_.*|MFD_.*|eventfd.*"
    r"|pidfd_.*|O_(TMPFILE|PATH|DIRECT|NOATIME|LARGEFILE)|fdatasync|pipe2|splice|copy_file_range"
    r"|getrandom|.*xattr|[gs]etres[ug]id|unshare|setns",
    mmap: r"MAP_(?!SHARED|PRIVATE|ANON).*|MADV_(?!NORMAL|RANDOM|SEQUENTIAL|WILLNEED|DONTNEED).*",
    socket: r"SO_(PEERCRED|PASSCRED)|SOCK_(NONBLOCK|CLOEXEC)|TCP_(KEEPIDLE|CORK|QUICKACK|USER_.*)",
    select: r"epoll|EPOLL.*|POLLRDHUP",
    signal: r"pidfd_.*|sigtimedwait|sigwaitinfo|SIGRT.*|SIGPWR",
    resource: r"prlimit|RUSAGE_THREAD",
    fcntl: r"F_(.*PIPE_SZ|.*SEAL.*)",
    time: r"CLOCK_(BOOTTIME|TAI)|pthread_getcpuclockid",
}.items():
    for name in filter(re.compile(pattern).fullmatch, dir(module)):
        delattr(module, name)
sysconf, known = os.sysconf, os.sysconf_names.keys() - {"SC_AVPHYS_PAGES"}
os.sysconf = lambda name: sysconf(name if name in known else "")
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        # threadpoolctl lists libraries from this file on Linux, and asks the loader on macOS.
        if re.match(r"/(proc(?!/self/maps)|sys|dev/shm)\b", str(arguments[0])):
            raise FileNotFoundError(errno.ENOENT, "macOS lacks it", arguments[0])
    elif event == "ctypes.dlsym" and arguments[1] in ("prctl", "mallopt", "malloc_trim"):
        raise AttributeError(arguments[1])

sys.addaudithook(refuse)
assert not hasattr(os, "sched_getaffinity")
try:
    open("/proc/self/cgroup")
    sys.exit("/proc is still there")
except FileNotFoundError:
    pass
"""

JOBS = """
import contextlib, io, json, os, sys, tempfile
import stampflow as sf
from stampflow.cli.app import app
from stampflow.core.cpu.memory import available_memory

data, results = sys.argv[1], []
os.chdir(tempfile.mkdtemp(dir=os.path.dirname(data)))
for i, settings in enumerate([sf.BoostedTrees(rounds=3), sf.MLP(hidden=(4,), epochs=1)]):
    for _ in "trains", "resumes":
        model = sf.train(data, "high", settings, valid_fraction=0.2, checkpoint_dir=f"c{i}")
    model.save("model")
    results += [model.fingerprint, sf.load("model").predict_proba(data).tolist()]
with contextlib.redirect_stdout(io.StringIO()):
    app(["train", data, "--label", "high", "--rounds", "2", "--out", "m"], standalone_mode=False)
    app(["predict", "m", data, "--out", "p.csv"], standalone_mode=False)
assert available_memory() > 0 and "ray" not in sys.modules
print(json.dumps([*results, open("p.csv").read()]))
"""


def test_one_process_gives_the_same_results_without_what_macos_lacks(tmp_path):
    data = write(for_label(make_table(300), "high"), tmp_path / "t.csv")
    usual, stripped = (run_python("-c", start + JOBS, data).stdout for start in ("", LIKE_MACOS))
    assert len(json.loads(usual)) == 5
    assert stripped == usual


def test_what_needs_linux_says_so(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(sf.SettingError, match="memory_limit .* needs Linux"):
        sf.train(make_table(50), "high", memory_limit="1GB")
    with pytest.raises(sf.SettingError, match="shared_memory.* needs Linux"):
        sf.Cluster(workers=2, link="shared_memory")
