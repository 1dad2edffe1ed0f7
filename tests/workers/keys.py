import time

import jwt

API_KEY, WORKER_KEY, JWT_SECRET = "backend-key-0123456789", "worker-key-0123456789", "jwt-secret-" + "0123456789" * 4


def token_for(owner, **claims):
    return jwt.encode({"sub": owner, "exp": int(time.time()) + 3600, **claims}, JWT_SECRET)
