"""Context parallelism for transformers' models, by hooks at the few places that all of them share."""

from ringattn.integrations.transformers import migration  # noqa: F401 (Old pickles name modules that it provides.)
