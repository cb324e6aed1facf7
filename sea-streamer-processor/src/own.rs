//! Consumers and producers that a program hands over, under URLs like `own:///orders`.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use sea_streamer_socket::Registry;
use sea_streamer_types::{
    Result, StreamName, StreamUrl,
    backend::Subscription,
    traits::{Consumer, DynConsumer, DynProducer, Producer},
};

use crate::wrong;

const SCHEME: &str = "own";

/// Clones share what they hold, which only one run can have.
#[derive(Clone, Default)]
pub(crate) struct Own {
    consumers: Slots<DynConsumer>,
    producers: Slots<DynProducer>,
    repeated: Option<String>,
}

struct Slots<T>(BTreeMap<String, Arc<Mutex<Option<T>>>>);

impl<T> Clone for Slots<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Slots<T> {
    /// Returns whether the name was free.
    fn put(&mut self, name: &str, value: T) -> bool {
        self.0.insert(name.to_owned(), Arc::new(Mutex::new(Some(value)))).is_none()
    }

    fn check_are_among(&self, names: &[String], role: &str) -> Result<()> {
        self.0.keys().find(|name| !names.contains(name)).map_or(Ok(()), |name| {
            Err(wrong(format!("{name:?} is unused: no {role} has the URL {}", Own::url(name))))
        })
    }

    fn take(&self, name: &str, method: &str) -> Result<T> {
        let missing = || wrong(format!("{method} has been given nothing called {name:?}"));
        self.0.get(name).ok_or_else(missing)?.lock().take().ok_or_else(|| {
            wrong(format!("what {method} was given as {name:?} serves once, and has been used"))
        })
    }
}

impl Own {
    pub(crate) fn add_consumer(&mut self, name: &str, consumer: impl Consumer + 'static) {
        if !self.consumers.put(name, consumer.into_dyn()) {
            self.repeated = Some(name.to_owned());
        }
    }

    pub(crate) fn add_producer(&mut self, name: &str, producer: impl Producer + 'static) {
        if !self.producers.put(name, producer.into_dyn()) {
            self.repeated = Some(name.to_owned());
        }
    }

    pub(crate) fn url(name: &str) -> String {
        format!("{SCHEME}:///{name}")
    }

    /// `registry`, with these under their URLs.
    ///
    /// # Errors
    /// One of these would be left out, because none of `inputs` or `outputs` names it.
    pub(crate) fn added_to<'a>(
        &self,
        registry: &Registry,
        inputs: impl Iterator<Item = &'a String>,
        outputs: impl Iterator<Item = &'a String>,
    ) -> Result<Registry> {
        let (inputs, outputs) = (names_in(inputs)?, names_in(outputs)?);
        // A program may have a backend of its own with this scheme.
        let is_ours = !registry.has(SCHEME) && inputs.len() + outputs.len() > 0;
        if !is_ours && self.consumers.0.is_empty() && self.producers.0.is_empty() {
            return Ok(registry.clone());
        }
        if let Some(name) = &self.repeated {
            return Err(wrong(format!("two consumers or two producers are called {name:?}")));
        }
        self.consumers.check_are_among(&inputs, "source")?;
        self.producers.check_are_among(&outputs, "output")?;
        let (consumers, producers) = (self.consumers.clone(), self.producers.clone());
        let source = move |_, asked: Subscription| {
            std::future::ready(match &asked.streams[..] {
                [name] => consumers.take(name, "input_from"),
                _ => Err(wrong(format!("a {SCHEME}:// URL names one consumer"))),
            })
        };
        let sink =
            move |_, name: StreamName| std::future::ready(producers.take(&name, "output_to"));
        Ok(registry.clone().register_pair(SCHEME, &[], source, sink))
    }
}

/// The names in those of the URLs that have this scheme.
fn names_in<'a>(urls: impl Iterator<Item = &'a String>) -> Result<Vec<String>> {
    let urls = urls.map(|url| url.parse()).collect::<Result<Vec<StreamUrl>>>()?;
    Ok(urls
        .iter()
        .filter(|url| url.scheme() == SCHEME)
        .map(|url| url.segments().join("/"))
        .collect())
}
