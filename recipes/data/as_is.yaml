# For text that is already clean: no filters and no deduplication. Use it as +data=as_is.
filters: []
deduplicate: false
