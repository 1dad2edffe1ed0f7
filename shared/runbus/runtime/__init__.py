"""What every runbus process needs: settings, backoff, logs, metrics, traces, health and shutdown."""
