from prometheus_client import Counter, Gauge

SERVICE = "host"

RUNNING = Gauge("runbus_host_runs", "Runs on this host.")
CAPACITY = Gauge("runbus_host_capacity", "The most runs that this host takes.")
STALLS = Counter("runbus_loop_stalls", "Times that agent code blocked the event loop for over a second.", ["agent"])
