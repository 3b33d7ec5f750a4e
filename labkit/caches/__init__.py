"""Where keys and values live. Every format answers to the verbs of `store.Store`."""
