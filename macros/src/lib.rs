//! `#[derive(Module)]`. Use it through `ggml_torch::nn`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{
    Data, DeriveInput, Error, Field, Fields, LitStr, Result, parse_macro_input, parse_quote,
};

/// Implements `Module` for a struct or an enum. The names of the fields are the state-dict keys.
///
/// | Attribute | Effect |
/// |---|---|
/// | `#[module(skip)]` | Leaves the field out. A field of an unknown type needs this |
/// | `#[module(buffer)]` | Makes a tensor, or a list of them, a buffer: saved, but not trained |
/// | `#[module(flatten)]` | Its keys appear without the field's name before them |
/// | `#[module(rename = "key")]` | Uses `key` in place of the field's name |
///
/// The only field of a tuple struct or variant is flattened. Those of a longer one are numbered.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

#[derive(Default)]
struct Attributes {
    skip: bool,
    buffer: bool,
    /// Empty for a flattened field.
    key: Option<String>,
}

fn attributes(field: &Field) -> Result<Attributes> {
    let mut found = Attributes::default();
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("module")) {
        attribute.parse_nested_meta(|meta| {
            match meta.path.get_ident().map(ToString::to_string).as_deref() {
                Some("skip") => found.skip = true,
                Some("buffer") => found.buffer = true,
                Some("flatten" | "rename") if found.key.is_some() => {
                    return Err(meta.error("a field can be flattened or renamed only once"));
                }
                Some("flatten") => found.key = Some(String::new()),
                Some("rename") => found.key = Some(meta.value()?.parse::<LitStr>()?.value()),
                _ => {
                    return Err(
                        meta.error("expected `skip`, `buffer`, `flatten` or `rename = \"..\"`")
                    );
                }
            }
            Ok(())
        })?;
    }
    Ok(found)
}

/// A match arm that lists the members of `path`, each through the `Field` method `getter`.
fn arm(path: &TokenStream, fields: &Fields, getter: &str) -> Result<TokenStream> {
    let (mut bindings, mut members, mut keys) = (Vec::new(), Vec::new(), Vec::new());
    for (position, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
        let Attributes { skip, buffer, key } = attributes(field)?;
        if skip {
            continue;
        }
        let key = key.unwrap_or_else(|| match &field.ident {
            Some(name) => name.unraw().to_string(),
            None if fields.len() == 1 => String::new(),
            None => position.to_string(),
        });
        if !key.is_empty() && keys.contains(&key) {
            return Err(Error::new(field.span(), format!("two fields have the key `{key}`")));
        }
        let span = field.ty.span();
        let (binding, getter) =
            (format_ident!("field_{position}", span = span), format_ident!("{getter}"));
        bindings.push(quote!(#member: #binding));
        let check =
            buffer.then(|| quote_spanned!(span=> ::ggml_torch::nn::derived::buffer(#binding);));
        members.push(quote_spanned! {span=>
            (#key.into(), { #check ::ggml_torch::nn::derived::Field::#getter(#binding, #buffer) })
        });
        keys.push(key);
    }
    Ok(quote!(#path { #(#bindings,)* .. } => ::std::vec![#(#members),*],))
}

fn expand(mut input: DeriveInput) -> Result<TokenStream> {
    let variants: Vec<(TokenStream, &Fields)> = match &input.data {
        Data::Struct(data) => vec![(quote!(Self), &data.fields)],
        Data::Enum(data) => (data.variants.iter())
            .map(|syn::Variant { ident, fields, .. }| (quote!(Self::#ident), fields))
            .collect(),
        Data::Union(_) => return Err(Error::new(input.ident.span(), "a union cannot be a module")),
    };
    let arms = |getter| {
        variants.iter().map(|(path, fields)| arm(path, fields, getter)).collect::<Result<Vec<_>>>()
    };
    let (shared, mutable) = (arms("member")?, arms("member_mut")?);
    let paths = variants.iter().map(|(path, _)| path);
    let titles: Vec<String> = match &input.data {
        Data::Enum(data) => data.variants.iter().map(|variant| variant.ident.to_string()).collect(),
        _ => vec![input.ident.to_string()],
    };

    let derived = quote!(::ggml_torch::nn::derived);
    if input.generics.type_params().next().is_some() {
        let bounds = &mut input.generics.make_where_clause().predicates;
        bounds.push(parse_quote!(Self: ::std::marker::Send + ::std::marker::Sync + 'static));
        for field in variants.iter().flat_map(|(_, fields)| fields.iter()) {
            let kind = &field.ty;
            bounds.extend(
                (!attributes(field)?.skip)
                    .then(|| -> syn::WherePredicate { parse_quote!(#kind: #derived::Field) }),
            );
        }
    }
    let (name, (parameters, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #parameters #derived::Field for #name #arguments #bounds {
            fn member(&self, _: bool) -> #derived::MemberRef<'_> {
                #derived::Member::Module(self)
            }
            fn member_mut(&mut self, _: bool) -> #derived::MemberMut<'_> {
                #derived::Member::Module(self)
            }
        }
        #[automatically_derived]
        impl #parameters ::ggml_torch::nn::Module for #name #arguments #bounds {
            fn title(&self) -> &'static str {
                match self { #(#paths { .. } => #titles,)* }
            }
            fn members(&self) -> #derived::Named<#derived::MemberRef<'_>> {
                match self { #(#shared)* }
            }
            fn members_mut(&mut self) -> #derived::Named<#derived::MemberMut<'_>> {
                match self { #(#mutable)* }
            }
        }
    })
}
