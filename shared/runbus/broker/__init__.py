"""All that knows NATS: subjects, streams, stores, queues and the reader."""
