"""Images and video on their way into a store. docs/media.md is the manual."""
