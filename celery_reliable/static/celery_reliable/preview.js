"use strict";
// Shows a schedule's next fires while its form is being filled in.
document.addEventListener("DOMContentLoaded", () => {
    const preview = document.getElementById("reliable-preview");
    const form = preview?.closest("form");
    if (!form?.elements.cron) {
        return;
    }
    const timing = /^(cron|both_days|every|timezone|(at|starts_at|ends_at)_[01])$/;
    let latest, timer;

    async function refresh() {
        const query = new URLSearchParams([...new FormData(form)].filter(([name]) => timing.test(name)));
        query.set("schedule", preview.dataset.schedule);
        const request = (latest = fetch(`${preview.dataset.url}?${query}`).then((r) => r.json()));
        const answer = await request.catch(() => ({ lines: ["No preview just now."], valid: false }));
        if (request === latest) {
            preview.textContent = answer.lines.join("\n");
            preview.classList.toggle("invalid", !answer.valid);
        }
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
