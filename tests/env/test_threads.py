import _thread
import threading
import time

import pytest

from cloudbundle import threads


def test_ctrl_c_while_a_thread_starts(monkeypatch):
    start, started = threading.Thread.start, []

    def start_then_interrupt(thread):
        start(thread)
        started.append(thread)
        if len(started) == 3:
            time.sleep(0.05)  # so that it waits for a task, and is the first to be told to end
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        threads.run_all(threads.sleep, [600] * 4, 4)
    for thread in started:
        thread.join(60)
    assert [thread.is_alive() for thread in started] == [False] * 3


def test_after_ctrl_c_every_task_has_ended():
    ended = []

    def task():
        try:
            time.sleep(0.05)
            _thread.interrupt_main()
            threads.sleep(600)
        finally:
            time.sleep(0.2)
            ended.append(True)

    pool = threads.Pool(1)
    with pytest.raises(KeyboardInterrupt):
        try:
            pool.submit(task)
            pool.wait()
        finally:
            pool.cancel()
    assert ended


def test_the_first_error_stops_the_other_tasks():
    with pytest.raises(ZeroDivisionError):
        threads.run_all(lambda n: threads.sleep(600 / n), [1, 1, 0], 3)
