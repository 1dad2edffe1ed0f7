from prometheus_client import Counter, Gauge

SERVICE = "delivery"

READERS = Gauge("runbus_readers", "Event streams that are open on this replica.")
DISCONNECTS = Counter("runbus_disconnects", "Runs whose last reader on this replica went away.")
