// The slide's name, predicted label and warnings.

import { getElement, createNotice } from "../core/dom.js";
import { watchState } from "../core/state.js";

watchState(["name", "slide", "map"], ({ name, slide, map }) => {
  document.title = `${name} · slidemaps`;
  getElement("name").textContent = name;
  const metadata = [
    slide?.patient && `Patient ${slide.patient}`,
    slide?.site && `Site ${slide.site}`,
  ];
  getElement("case").textContent = metadata.filter(Boolean).join(" · ");
  Object.assign(getElement("call"), {
    hidden: !map,
    className: `call ${map?.call}`,
    textContent: map?.callText,
  });
  getElement("taught-tag").hidden = !map?.key.taught;
  getElement("threshold-tag").hidden = !map || map.key.threshold === slide.threshold;
  getElement("threshold-tag").textContent = `at a threshold of ${map?.key.threshold}`;
  getElement("areas").textContent = map?.areas ?? "";
  getElement("reason").textContent = map?.reason ?? "";
  getElement("notices").replaceChildren(
    ...[...(map?.notices ?? []), ...(slide?.notices ?? [])].map(createNotice),
  );
});
