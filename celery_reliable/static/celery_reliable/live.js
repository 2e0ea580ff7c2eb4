"use strict";
// Refreshes a page of the console while someone can see it.
{
    const SHORTEST_WAIT = 10_000, PATIENCE = 30_000;
    const part = (page) => page.getElementById("reliable-live");
    let isDue = false;

    // Replacing it would take away a selection, or the place of someone who uses the keyboard.
    function isInUse() {
        const selection = document.getSelection();
        const isSelected = !selection.isCollapsed && part(document).contains(selection.anchorNode);
        return isSelected || part(document).querySelector(":focus-visible");
    }

    async function load() {
        const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE) });
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        return response.ok && part(page);  // the login page has none
    }

    async function refresh() {
        isDue = document.hidden;
        if (isDue) {
            return;
        }
        const began = performance.now();
        const fresh = await load().catch(() => null);
        const notice = document.getElementById("reliable-stale");
        notice.hidden = Boolean(fresh);
        notice.textContent = fresh ? "" : "This page could not refresh itself, so it may be out of date.";
        if (fresh && !isInUse()) {
            part(document).replaceWith(fresh);
        }
        // So an open page keeps the database busy for at most a fiftieth of the time.
        setTimeout(refresh, Math.min(Math.max(SHORTEST_WAIT, 50 * (performance.now() - began)), 120_000));
    }

    document.addEventListener("visibilitychange", () => isDue && refresh());
    setTimeout(refresh, SHORTEST_WAIT);
}
