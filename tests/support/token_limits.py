"""A factory for models with specified token limits."""

import modelport as mp
from modelport.domain.model import Api, Limit


def make_model(name="m", *, context=0, output=0, input=0, **fields):
    return mp.Model(name, "p", Api(name), limit=Limit(context, output, input), **fields)
