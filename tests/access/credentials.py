import time
import uuid

import jwt

SECRET, OLD_SECRET = "users-secret-" + "a1" * 16, "users-old-secret-" + "b2" * 16
API_KEY, OLD_API_KEY, WORKER_KEY = "backend-key-0123456789", "backend-old-key-0123456789", "worker-key-0123456789"
SITE = "https://app.example.com"
SETTINGS = {
    "jwt_secret": f"{SECRET},{OLD_SECRET}",
    "api_keys": f"{API_KEY}, {OLD_API_KEY}",
    "worker_keys": WORKER_KEY,
    "secret_key": "sealing-secret-" + "c3" * 16,
    "guests": "true",
    "allowed_origins": "HTTPS://App.Example.com:443/",
}


def token(subject=None, key=SECRET, algorithm="HS256", headers=None, **claims):
    """For a new user, unless `subject` names one. A claim given as None is left out."""
    claims = {"sub": subject or uuid.uuid4().hex, "exp": int(time.time()) + 600} | claims
    return jwt.encode({name: value for name, value in claims.items() if value is not None}, key, algorithm, headers)
