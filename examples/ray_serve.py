"""Serve a classifier with Ray Serve. It needs `ray[serve]`.

serve run ray_serve:build path=late.stampflow
curl localhost:8000 --json '{"month": 7, "day": 4, "carrier": "UA", ...}'
"""

from ray import serve
from starlette.responses import JSONResponse

import stampflow as sf


@serve.deployment
class Predictor:
    def __init__(self, model):
        self.model = model

    async def __call__(self, request):
        try:
            body = await request.json()
            rows = body if isinstance(body, list) else [body]
            # A model takes text for a path, which a request must not be able to make it open.
            if not all(isinstance(row, dict) for row in rows):
                raise ValueError("send a row as an object, or a list of those")
            probabilities = self.model.predict_proba(rows)
        except (ValueError, sf.DataError) as error:
            return JSONResponse({"error": str(error)}, 400)
        return {"classes": self.model.classes, "probabilities": probabilities.tolist()}


def build(arguments):
    """The model travels to each replica, so no other node needs its file."""
    return Predictor.bind(sf.load(arguments["path"]))
