"""Reads the load on a region's links."""


def link_loads(federation):
    """Returns each loaded link's load, by name."""
    federation.load.refresh()
    found = {}
    for cluster in federation.clusters.values():
        if cluster.inventory.network:
            routing = cluster.routing
            channels = (*routing.uplinks.values(), *routing.global_links.values())
            found |= {own.name: own.load for each in channels for own in (each, *each.rails) if own.load}
            on_torus = enumerate(routing.torus.loads.tolist()) if routing.torus else ()
            found |= {routing.torus.name(link): load for link, load in on_torus if load}
    return found
