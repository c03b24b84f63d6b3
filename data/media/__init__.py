"""Images and video at training time: where they sit in a store, and their pixels. docs/media.md is the manual."""
