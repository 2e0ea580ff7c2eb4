"use strict";
// Shows a schedule's next fires while its form is being filled in, and keeps the form in its zone.
document.addEventListener("DOMContentLoaded", () => {
    const preview = document.getElementById("reliable-preview");
    const form = preview?.closest("form");
    if (!form?.elements.cron) {
        return;
    }
    const timing = /^(opened|enabled|jitter|cron|both_days|every|timezone|(at|starts_at|ends_at)_[01])$/;
    let latest, timer;

    async function refresh() {
        const query = new URLSearchParams([...new FormData(form)].filter(([name]) => timing.test(name)));
        query.set("schedule", preview.dataset.schedule);
        if (form.elements.enabled) {
            query.set("enabled_shown", "1");
        }
        const request = (latest = fetch(`${preview.dataset.url}?${query}`).then((r) => r.json()));
        const answer = await request.catch(() => ({ lines: ["No preview just now."], valid: false }));
        if (request === latest) {
            preview.textContent = answer.lines.join("\n");
            preview.classList.toggle("invalid", !answer.valid);
        }
    }

    // Django's Today and Now take the server's zone from here.
    function wallClock() {
        const { value, placeholder } = form.elements.timezone;
        for (const timeZone of [value.trim().replace(/\s+/g, "_"), placeholder, "UTC"]) {
            try {
                return new Date(new Date().toLocaleString("sv-SE", { timeZone }).replace(" ", "T"));
            } catch {
                // not a zone, so try the next
            }
        }
    }
    if (window.DateTimeShortcuts) {
        window.DateTimeShortcuts.now = wallClock;
    }

    // The calendar and clock shortcuts set a field with no input event, and then focus it.
    for (const event of ["input", "focusin"]) {
        form.addEventListener(event, ({ target }) => {
            if (timing.test(target.name) && (event === "input" || target.value)) {
                clearTimeout(timer);
                timer = setTimeout(refresh, 200);
            }
        });
    }
});
