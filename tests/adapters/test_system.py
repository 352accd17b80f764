import pickle
import subprocess
import sys
import time

from modelport.adapters.system import StructLog, SystemClock, SystemRandom

SCRIPT_PRELUDE = "import sys, logging; from modelport.adapters.system import StructLog; log = StructLog()\n"


def run_python_script(script):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT_PRELUDE + script], capture_output=True, text=True, check=True
    )
    return process.stdout + process.stderr


def test_unpickled_services_return_valid_values():
    clock, random, log = pickle.loads(pickle.dumps((SystemClock(), SystemRandom(), StructLog())))
    assert abs(clock.time() - time.time()) < 60
    assert clock.monotonic() <= time.monotonic()
    assert all(0 <= random.fraction() < 1 for _ in range(100))
    assert len(bytes.fromhex(random.token(8))) == 8
    assert log == StructLog()


def test_unconfigured_logging_prints_and_imports_nothing():
    assert (
        run_python_script("log.warning('a'); log.debug('b'); print('structlog' in sys.modules)") == "False\n"
    )


def test_enabled_level_logs_one_key_value_line():
    script = "logging.basicConfig(level='INFO'); log.debug('a'); log.info('b', text='x\\ny')"
    assert run_python_script(script) == "INFO:modelport:event='b' text='x\\ny'\n"


def test_application_structlog_processors_are_used():
    script = (
        "import structlog; structlog.configure(processors=[structlog.processors.JSONRenderer()])\n"
        "logging.basicConfig(format='%(message)s'); log.warning('a', n=1)"
    )
    assert run_python_script(script) == '{"n": 1, "event": "a"}\n'
