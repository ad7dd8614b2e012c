// A Deep Zoom image of one slide, with at most one overlay. Coordinates are in level-0 pixels.

import { buildApiUrl } from "../core/api.js";
import { reportTileError } from "../core/polling.js";

const TILE_PX = 256;
const UM_PER_PX_AT_1X = 10;
const TRANSPARENT_IMAGE = "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg'/>";

// Seams appear between tiles with fractional pixel edges. So the scale is quantized, in steps of
// under 1%, to an integer tile width, and each level's origin is aligned to a tile corner.
const INTEGER_PIXEL_CRS = L.extend({}, L.CRS.Simple, {
  scale(zoom) {
    const [level, minTilePx] = [Math.round(zoom), TILE_PX / 2];
    return (2 ** level * Math.round(minTilePx * 2 ** (zoom - level))) / minTilePx;
  },
});
const AlignedTileLayer = L.TileLayer.extend({
  _onCreateLevel(level) {
    level.origin = level.origin.divideBy(TILE_PX).round().multiplyBy(TILE_PX);
  },
});

export class Pane {
  constructor(container, slide, options = {}) {
    this.slide = slide;
    this.overlays = []; // the last is current; the others stay until it has loaded
    this.map = L.map(container, {
      crs: INTEGER_PIXEL_CRS,
      minZoom: -3,
      maxZoom: slide.maxZoom + slide.extraZoom,
      zoomSnap: 0,
      wheelPxPerZoomLevel: 90,
      zoomAnimation: !matchMedia("(prefers-reduced-motion)").matches,
      fadeAnimation: false,
      doubleClickZoom: false,
      trackResize: false,
      zoomControl: false,
      attributionControl: false,
      ...options,
    });
    const url = buildApiUrl("slide.jpg", { slide: slide.name, result: slide.version });
    const slideLayer = this.createTileLayer(url, slide.maxZoom, { zIndex: 1 });
    // At a fractional devicePixelRatio, the opaque tiles overlap by 1 px to hide seams.
    slideLayer.on("tileload", ({ tile: { style } }) => {
      if (devicePixelRatio % 1) style.width = style.height = `${slideLayer.getTileSize().x + 1}px`;
    });
    slideLayer.addTo(this.map);
  }

  // At `slide.maxZoom`, one screen pixel is one level-0 pixel.
  toMap = (x, y) => L.CRS.Simple.pointToLatLng(L.point(x, y), this.slide.maxZoom);
  toSlide = (latlng) => this.map.project(latlng, this.slide.maxZoom);
  toBounds = ([x, y, width, height]) =>
    L.latLngBounds(this.toMap(x, y), this.toMap(x + width, y + height));
  getZoomFor = (magnification) =>
    this.slide.maxZoom + Math.log2((magnification * this.slide.umPerPx) / UM_PER_PX_AT_1X);

  get slidePxPerScreenPx() {
    return this.map.getZoomScale(this.slide.maxZoom);
  }

  get view() {
    const magnification = UM_PER_PX_AT_1X / (this.slide.umPerPx * this.slidePxPerScreenPx);
    return { ...this.toSlide(this.map.getCenter()), magnification };
  }

  set view({ x, y, magnification }) {
    this.map.setView(this.toMap(x, y), this.getZoomFor(magnification), { animate: false });
  }

  createTileLayer(url, finestZoom, options) {
    const [width, height] = this.slide.size;
    const zoomOffset = L.Browser.retina ? 1 : 0;
    const layer = new AlignedTileLayer(`${url}&z={z}&x={x}&y={y}`, {
      bounds: this.toBounds([0.25, 0.25, width - 0.5, height - 0.5]),
      tileSize: TILE_PX >> zoomOffset,
      zoomOffset: zoomOffset,
      minNativeZoom: -zoomOffset,
      maxNativeZoom: finestZoom - zoomOffset,
      minZoom: -Infinity,
      maxZoom: 99,
      errorTileUrl: TRANSPARENT_IMAGE,
      ...options,
    });
    layer.on("tileloadstart", ({ tile, coords }) => {
      // Clip the tile to the slide's bounds.
      const sidePx = TILE_PX * 2 ** (this.slide.maxZoom - coords.z - zoomOffset);
      const [right, bottom] = [coords.x + 1 - width / sidePx, coords.y + 1 - height / sidePx];
      const formatInset = (fraction) => (fraction > 0 ? `${100 * fraction}%` : "-1px");
      if (right > 0 || bottom > 0)
        tile.style.clipPath = `inset(-1px ${formatInset(right)} ${formatInset(bottom)} -1px)`;
      tile.dataset.url = tile.src;
    });
    layer.on("tileerror", ({ tile }) => {
      tile.classList.add("failed");
      if (tile.isConnected) reportTileError(tile.dataset.url);
    });
    return layer;
  }

  /** A new version of the same layer replaces the old one once loaded, to avoid flicker. */
  showLayer(layer, key) {
    const url = layer && buildApiUrl("layer.png", { ...key, layer: layer.id });
    if (url === this.overlayUrl) return;
    const [previousOverlay] = this.overlays;
    const retainsPrevious = layer && layer.id === this.layerId;
    for (const overlay of this.overlays.splice(retainsPrevious ? 1 : 0)) overlay.remove();
    [this.overlayUrl, this.layerId] = [url, layer?.id];
    if (!layer) return;
    const className = `overlay ${retainsPrevious ? "arriving" : ""}`;
    const overlay = this.createTileLayer(url, this.slide.maxZoom + this.slide.extraZoom, {
      className,
      zIndex: 2,
    });
    this.overlays.push(overlay);
    const swapOverlays = () => {
      if (!retainsPrevious || this.overlays.at(-1) !== overlay) return;
      previousOverlay.remove();
      this.overlays = [overlay];
      overlay.getContainer().classList.remove("arriving");
    };
    overlay.once("load", swapOverlays).addTo(this.map);
    if (!overlay.isLoading()) swapOverlays(); // none of the slide is in view
  }

  addControl(position, content) {
    L.DomEvent.disableClickPropagation(content);
    Object.assign(L.control({ position }), { onAdd: () => content }).addTo(this.map);
  }

  remove() {
    this.map._animatingZoom = false; // prevents Leaflet from finishing a zoom on a removed map
    this.map.remove();
  }
}
